import copy
import operator

import numpy as np
import pytest
from helpers import assert_same, lists

import parallel_device as pdev
from parallel_device import collectives, errors


@pytest.mark.every_backend
def test_assigns_from_the_driver(dev):
    v = pdev.Variable([1.0, 2.0], device=dev, name="v")
    snapshot = v.read()
    v.assign_add(dev.pack([np.ones(2), np.zeros(2)]))
    v -= 0.5
    assert lists(dev, v) == [[1.5, 2.5], [0.5, 1.5]]
    v.assign([3, 4])
    assert_same(v.numpy(), [3.0, 4.0])
    assert lists(dev, snapshot) == [[1, 2], [1, 2]]
    assert (v.shape, v.dtype, v.name) == ((2,), np.float64, "v")


@pytest.mark.every_backend
def test_assigns_inside_a_step(dev):
    captured, passed = pdev.Variable(dev.device_ids * 1.0), pdev.Variable(10.0, device=dev)

    def step(passed):
        before = captured.read()
        captured.assign_add(collectives.all_reduce(passed))
        passed -= captured * 2
        return before, captured

    assert dev.unpack(dev.run(step, passed)) == [(0, 20), (1, 21)]
    assert dev.unpack([captured, passed]) == [[20, -30], [21, -32]]


def test_it_acts_as_its_value(dev):
    v = pdev.Variable(np.arange(3.0), device=dev)
    assert_same((np.ones(3) @ v + np.sum(v * v) - v[1]).numpy(), 7.0)
    assert_same((dev.replicate(1.0) + v).numpy(), [1.0, 2.0, 3.0])
    assert float(collectives.all_reduce(v).max()) == 4
    with pytest.raises(errors.InvalidArgumentError, match="assign"):
        operator.imul(v, 2)


@pytest.mark.every_backend
def test_it_does_not_share_memory_with_its_sources(dev):
    source = np.zeros(2)
    v, w = pdev.Variable(source, device=dev), pdev.Variable(device=dev)

    def step():
        own = v + 0
        w.assign(np.broadcast_to(own, 2))
        own += 1

    dev.run(step)
    source += 1
    assert v.numpy().tolist() == w.numpy().tolist() == [0, 0]


def test_reading_an_uninitialised_variable_fails_and_the_next_op_succeeds(dev):
    v = pdev.Variable(device=dev, shape=(2,), dtype="float32", name="bias")
    for read in [v.read, lambda: v + 1, lambda: v.assign_add(1), lambda: dev.run(v.read)]:
        with pytest.raises(errors.FailedPreconditionError, match=r"'bias'.*uninitialised"):
            read()
        assert lists(dev, dev.device_ids + 1) == [1, 2]
    v.assign([1, 2])
    assert_same(v.numpy(), np.float32([1, 2]))


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda v: v.assign([1, 2, 3]), r"shape \(3,\)"),
        (lambda v: v.assign(1), r"shape \(\)"),
        (lambda v: v.assign_add([1]), r"shape \(1,\)"),
        (lambda v: v.assign([0.5, 1.5]), "dtype float64"),
        (lambda v: v.assign_sub(0.5), "dtype float64"),
        (lambda v: v.assign_add(1000), "does not fit"),
    ],
)
def test_wrong_shapes_and_dtypes_are_refused(dev, update, cause):
    v = pdev.Variable(np.int8([1, 2]), device=dev)
    for attempt in [lambda: update(v), lambda: dev.run(update, v)]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            attempt()
    assert_same(v.numpy(), np.int8([1, 2]))


def test_shapes_may_differ_by_rank_or_be_left_open(dev):
    uneven = pdev.Variable(dev.split(np.arange(3)))
    uneven += uneven
    assert (uneven.shape, lists(dev, uneven)) == ((None,), [[0, 2], [4]])
    growing = pdev.Variable([1], device=dev, shape=(None,))
    growing.assign([1, 2, 3])
    assert growing.shape == (3,)
    settled_later = pdev.Variable(device=dev)
    settled_later.assign([1.0])
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        settled_later.assign([1.0, 2.0])


def test_it_needs_one_device(dev, other):
    with pytest.raises(errors.InvalidArgumentError, match="needs a device"):
        pdev.Variable(1.0)
    with pytest.raises(errors.InvalidArgumentError, match="another device"):
        pdev.Variable(other.device_ids, device=dev)
    with pytest.raises(errors.InvalidArgumentError, match="another device"):
        other.run(pdev.Variable(1.0, device=dev).assign, 2.0)


@pytest.mark.every_backend
def test_ops_through_execute(dev):
    [handle] = dev.execute("var_handle", [], {"shape": (), "dtype": np.float32})
    with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
        dev.execute("read_variable", [handle])
    assert dev.execute("assign_variable", [handle, dev.device_ids]) == []
    dev.execute("assign_add_variable", [handle, 0.5])
    assert lists(dev, dev.execute("read_variable", [handle])[0]) == [0.5, 1.5]
    for misuse in [lambda: handle + 1, lambda: dev.unpack(handle), handle.numpy]:
        with pytest.raises(errors.InvalidArgumentError, match="handle"):
            misuse()
    with pytest.raises(errors.InvalidArgumentError, match="handle"):
        dev.execute("read_variable", [dev.device_ids])
    dev.execute("destroy_resource", [handle])
    with pytest.raises(errors.FailedPreconditionError, match="destroyed"):
        dev.execute("read_variable", [handle])


@pytest.mark.every_backend
def test_a_destroyed_variable_stays_destroyed(dev):
    v = pdev.Variable(1.0, device=dev)
    assert float(dev.execute("read_variable", [v.handle])[0]) == 1
    v.destroy()
    v.destroy()
    for use in [v.read, lambda: v.assign(2.0)]:
        with pytest.raises(errors.FailedPreconditionError, match="destroyed"):
            use()
    assert "destroyed" in repr(v)


@pytest.mark.parametrize(
    ("initial", "value"),
    [
        (np.int32(0), np.int64(3_000_000_000)),
        (np.int64(0), np.uint64(2**63)),
        (np.datetime64(0, "s"), np.datetime64(1, "ms")),
        (np.zeros((), "U2,f4"), np.array(("long", 1), "U4,f4")),
        (np.zeros((), "i1,f4"), np.array((300, 1), "i8,f8")),
    ],
)
def test_a_whole_number_that_does_not_fit_is_refused(dev, tmp_path, initial, value):
    v = pdev.Variable(initial, device=dev)
    pdev.variables.save(tmp_path / "wide", pdev.Variable(value, device=dev))
    for put in [lambda: v.assign(value), lambda: pdev.variables.restore(tmp_path / "wide", v)]:
        with pytest.raises(errors.InvalidArgumentError, match="does not fit"):
            put()
    assert v.numpy() == initial


def test_integers_keep_their_digits_or_say_so(dev):
    v = pdev.Variable(2**62 + 1, device=dev)
    v += np.uint64(2)
    assert int(v) == 2**62 + 3
    for large in [2**53 + 1, np.int64(2**53 + 1)]:
        with pytest.warns(RuntimeWarning, match="is rounded"):
            pdev.Variable(0.0, device=dev).assign(large)
    with pytest.raises(errors.InvalidArgumentError, match="101 bits"):
        pdev.Variable(2**100, device=dev)


def test_a_copy_of_a_model_shares_its_device_and_not_its_variables(dev):
    model = {"device": dev, "w": pdev.Variable(1, device=dev)}
    average = copy.deepcopy(model)
    model["w"] += 1
    assert (average["device"] is dev, int(average["w"])) == (True, 1)
