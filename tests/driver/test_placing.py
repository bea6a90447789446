import collections
import enum

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, assert_usable, lists

from parallel_device import errors

pytestmark = pytest.mark.every_backend

Pair = collections.namedtuple("Pair", "left right")


def test_scalars_round_trip(dev):
    assert lists(dev, dev.pack([1.5, 2.5])) == [1.5, 2.5]
    assert lists(dev, dev.device_ids) == [0, 1]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">f4").reshape(2, 3).T,
        np.arange(200_000)[::-2],
        np.zeros((0, 3)),
        np.array(["ab", "c"]),
        np.array(["2020-01-02"], "M8[D]"),
        np.array([(1, 2.5)], "i1,f8"),
        np.array([1.5], ml_dtypes.bfloat16),
    ],
    ids=lambda array: str(array.dtype),
)
def test_any_array_round_trips(dev, array):
    tensor = dev.replicate(array)
    for component in [*dev.unpack(tensor), tensor.numpy()]:
        assert_same(component, array)


def test_nests_match_by_key_and_lists_are_nests(dev):
    ordered = collections.OrderedDict(b=[3, None], a=Pair(4, 5))
    nest = dev.pack([{"a": Pair(1, 2), "b": [0, None]}, ordered])
    assert dev.unpack(nest) == [{"a": (1, 2), "b": [0, None]}, {"a": (4, 5), "b": [3, None]}]
    assert type(dev.unpack(nest)[1]["a"]) is Pair


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([1.0], "needs 2 values, one per rank, but got 1"),
        ([1.0, 2.0, 3.0], "but got 3"),
        ([np.float32(1), np.float64(1)], r"rank 0: float32\n  rank 1: float64"),
        ([{"a": 1}, {"a": 1.0}], r"at \['a'\]"),
        ([{"a": 1}, {"b": 1}], "same structure"),
        ([np.array([{}]), np.array([{}])], "object arrays"),
        ([object(), object()], "type object"),
        ([np.ma.array([1], mask=[True])] * 2, "mask"),
        (3, "one value per rank"),
        ({"a": 1, "b": 2}, "one value per rank"),
    ],
)
def test_bad_values_are_refused_and_the_device_still_works(dev, values, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        dev.pack(values)
    assert_usable(dev)


def test_keys_that_cannot_be_sorted_match_too(dev):
    a, b = enum.Enum("Part", "a b")
    assert dev.unpack(dev.pack([{a: 1, b: 2}, {b: 4, a: 3}])) == [{a: 1, b: 2}, {a: 3, b: 4}]


def test_another_devices_tensor_is_refused(dev, other):
    ours, theirs = dev.replicate(1.0), other.replicate(1.0)
    for misuse in [
        lambda: dev.pack([theirs, theirs]),
        lambda: dev.unpack(theirs),
        lambda: ours + theirs,
        lambda: np.stack([ours, theirs]),
        lambda: dev.run(np.negative, theirs),
        lambda: dev.run(lambda x: x + theirs, ours),
        lambda: dev.run(lambda: theirs),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match="another device"):
            misuse()
    assert_usable(dev)


@pytest.mark.parametrize("length", [4, 200_000])
def test_changing_an_array_after_placing_it_leaves_the_tensor_alone(dev, length):
    source = np.zeros(length)
    frozen_view = source[:]
    frozen_view.flags.writeable = False
    tensors = [
        dev.pack([source, frozen_view]),
        dev.replicate(source),
        dev.split(source),
        dev.run(lambda x: x, source),
        dev.run(lambda: source[::-1]),
        np.broadcast_arrays(dev.replicate(0.0), source)[1],
    ]
    source += 1
    for tensor in tensors:
        for component in dev.unpack(tensor):
            component += 1
        assert not dev.concatenate(tensor).any()


def test_an_array_that_a_function_keeps_is_copied(dev):
    def make():
        cache = vars(collections).setdefault("kept_by_test", [])
        cache += [np.zeros(3), np.zeros(3)]
        return cache[-2], cache[-1].reshape(3, 1)

    def spoil():
        for array in vars(collections).pop("kept_by_test", []):
            array += 1

    whole, view = dev.run(make)
    dev.run(spoil)
    assert not dev.concatenate(whole).any()
    assert not dev.concatenate(view).any()


@pytest.mark.parametrize(("shape", "axis"), [((5, 2), 0), ((2, 5), -1), ((1,), 0), ((0, 2), 0)])
def test_split_is_array_split_and_concatenate_undoes_it(dev, shape, axis):
    array = np.arange(np.prod(shape)).reshape(shape)
    tensor = dev.split(array, axis)
    for piece, expected in zip(dev.unpack(tensor), np.array_split(array, 2, axis), strict=True):
        assert_same(piece, expected)
    assert_same(dev.concatenate(tensor, axis), array)


def test_bad_axes_and_shapes_are_named(dev):
    with pytest.raises(errors.InvalidArgumentError, match="axis 1 is out of range"):
        dev.split(np.ones(4), axis=1)
    with pytest.raises(errors.InvalidArgumentError, match=r"rank 1: \(1, 3\)"):
        dev.concatenate(dev.pack([np.ones((1, 2)), np.ones((1, 3))]))
    with pytest.raises(errors.InvalidArgumentError, match="needs tensors, but got ndarray"):
        dev.unpack(np.ones(2))
