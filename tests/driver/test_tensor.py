import copy
import operator
import pickle

import numpy as np
import pytest
from helpers import assert_same, assert_usable, lists, notes

from parallel_device import collectives, errors

DTYPES = ["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64", ">i4"]
SHAPES = [(), (0,), (1,), (5,), (3, 4), (2, 0, 3), (200, 200)]
OPS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
    *(operator.mod, operator.pow, operator.eq, operator.lt, operator.and_, operator.matmul),
    *(divmod, np.maximum, np.add.outer, np.allclose),
    lambda a, b: 2 - a,
    lambda a, b: a**2,
    lambda a, b: a * 0.5,
    lambda a, b: np.float32(3) * a,
    lambda a, b: np.ones(1, "int8") + a,
    lambda a, b: a == "text",
    lambda a, b: -a,
    lambda a, b: abs(a).max(),
    lambda a, b: a.sum(axis=-1, keepdims=True),
    lambda a, b: a.astype("complex128").imag,
    lambda a, b: a.T.reshape(-1),
    lambda a, b: a[..., ::-2],
    lambda a, b: a[None, a > b],
    lambda a, b: np.where(a, b, 0),
    lambda a, b: np.concatenate([a, b], axis=None),
    lambda a, b: np.unique(a, return_counts=True),
    lambda a, b: np.cumsum(a, dtype="complex128"),
    lambda a, b: np.multiply.reduce(a, axis=None),
]


def random_array(rng, shape, dtype):
    array = rng.integers(0, 5, (2, *shape, 2)).astype(dtype)
    return array[0, ..., 0] if rng.random() < 0.5 else array[0, ..., 0].copy()


@pytest.mark.slow
@pytest.mark.every_backend
def test_eager_ops_give_what_numpy_gives(dev, backend):
    rng = np.random.default_rng(0)
    compared, count = 0, 100 if backend == "ray" else 400
    for _ in range(count):
        op = OPS[rng.integers(len(OPS))]
        shape = SHAPES[rng.integers(len(SHAPES) - (op == np.add.outer))]
        a, b = ([random_array(rng, shape, d) for _ in range(2)] for d in rng.choice(DTYPES, 2))
        tensors = dev.pack(a), dev.pack(b)
        with np.errstate(all="ignore"):
            try:
                expected = list(map(op, a, b))
            except (TypeError, ValueError, IndexError) as error:
                with pytest.raises(type(error)):
                    op(*tensors)
                continue
            actual = dev.unpack(op(*tensors))
        for got, wanted in zip(actual, expected, strict=True):
            pairs = zip(got, wanted, strict=True) if isinstance(wanted, tuple) else [(got, wanted)]
            for pair in pairs:
                assert_same(*pair)
        compared += 1
    assert compared > 0.7 * count


@pytest.mark.every_backend
def test_components_of_different_lengths_compute(dev):
    tensor = dev.pack([np.ones(2), np.ones(3)]) * 2
    assert lists(dev, tensor) == [[2, 2], [2, 2, 2]]
    assert (tensor.shape, np.shape(tensor), tensor.ndim, tensor.size) == ((None,), (None,), 1, None)
    assert tensor.shapes == [(2,), (3,)]
    with pytest.raises(errors.InvalidArgumentError, match="differ in length"):
        len(tensor)


def test_shape_needs_one_number_of_axes(dev):
    tensor = dev.pack([np.ones(2), np.ones((1, 2))])
    assert lists(dev, tensor.sum()) == [2, 2]
    with pytest.raises(errors.InvalidArgumentError, match="numbers of axes"):
        _ = tensor.shape


def test_equal_components_convert(dev):
    assert_same(np.asarray(dev.replicate(np.array([1, np.nan]))), [1, np.nan])
    three = dev.replicate(3)
    assert (float(three), int(three), bool(three), three.item()) == (3.0, 3, True, 3)
    assert f"{three:.1f}" == "3.0"
    assert np.result_type(three, np.float32) == np.float64
    assert [int(row) for row in dev.replicate(np.arange(2))] == [0, 1]


@pytest.mark.parametrize("convert", [float, int, bool, np.asarray, lambda t: t.numpy()])
@pytest.mark.every_backend
def test_different_components_and_pieces_do_not_convert(dev, convert):
    pieces = dev.split(np.ones(8))
    large_pieces = dev.split(np.ones(200_000))
    for tensor in [
        dev.device_ids,
        pieces.sum(),
        np.sum(large_pieces * 2),
        *dev.execute(np.sum, [pieces]),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=r"unpack.*concatenate.*all_reduce"):
            convert(tensor)
    assert convert(collectives.all_reduce(pieces.sum())) == convert(dev.replicate(8.0))


@pytest.mark.parametrize(
    "mutate",
    [
        lambda t, host: operator.setitem(t, 0, 5),
        lambda t, host: np.add(t, 1, out=t),
        lambda t, host: np.add(t, 1, t),
        lambda t, host: operator.iadd(host, t),
        lambda t, host: np.add.at(t, 0, 1),
        lambda t, host: np.add.at(host, 0, t[0]),
        lambda t, host: np.copyto(t, 5),
        lambda t, host: np.copyto(host, t),
        lambda t, host: np.cumsum(t, 0, None, host),
        lambda t, host: np.put(t, 0, 5),
        lambda t, host: t.sort(),
        lambda t, host: t.fill(5),
        lambda t, host: t.clip(0, 1, t),
    ],
)
@pytest.mark.every_backend
def test_mutation_raises_and_changes_nothing(dev, mutate):
    tensor, host = dev.replicate(np.array([2.0, 1.0])) + 0, np.zeros(2)
    with pytest.raises(ValueError, match=r"immutable|read-only"):
        mutate(tensor, host)
    assert lists(dev, tensor) == [[2, 1], [2, 1]]
    assert not host.any()


def test_augmented_assignment_rebinds(dev):
    tensor = before = dev.device_ids
    tensor += 1
    assert (lists(dev, before), lists(dev, tensor)) == ([0, 1], [1, 2])


@pytest.mark.every_backend
def test_an_eager_error_names_the_rank(dev):
    with pytest.raises(IndexError) as caught:
        dev.pack([np.ones(3), np.ones(2)])[2]
    assert "rank 1 (CPU:1)" in notes(caught.value)
    assert_usable(dev)


def test_eager_results_must_be_arrays_of_one_dtype(dev):
    with pytest.raises(errors.InvalidArgumentError, match="same dtype"):
        np.real_if_close(dev.pack([1 + 0j, 1j]))
    with pytest.raises(errors.InvalidArgumentError, match="object"):
        dev.device_ids.astype(object)


def test_repr_shows_each_component_under_its_name(dev):
    assert repr(dev.pack([np.eye(2, dtype="int8"), np.int8(7)])) == (
        "ParallelTensor(dtype=int8,\n  CPU:0: [[1, 0],\n          [0, 1]]\n  CPU:1: 7)"
    )


def test_a_tensor_copies_as_itself_and_does_not_pickle(dev):
    tensor = dev.device_ids
    assert copy.deepcopy({"a": tensor})["a"] is tensor
    with pytest.raises(errors.InvalidArgumentError, match="unpack"):
        pickle.dumps(tensor)
