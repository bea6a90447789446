"""Steps, collectives, variables and checkpoints on blocks that are not NumPy's arrays."""

import numpy as np
import pytest
from helpers import assert_same, kill, lists
from strict import StrictArray, StrictComponent, components_of, strict_device, xp

import parallel_device as pdev
from parallel_device import collectives, errors, variables
from parallel_device._base import nests
from parallel_device._rank.commands import RunWithNotes
from parallel_device._rank.context import current
from parallel_device._rank.handles import record_of
from parallel_device.collectives._blocks import exchange_pieces

VALUES = [np.arange(12.0).reshape(3, 4) * (rank + 1) for rank in range(3)]


@pytest.fixture
def strict():
    with strict_device(3) as dev:
        yield dev


def kinds_held(tensor):
    return {type(part) for part in record_of(tensor).parts}


@pytest.mark.parametrize(
    "gap",
    [
        np.asarray,
        np.maximum.reduce,
        lambda x: x + np.ones(3),
        lambda x: x[np.array([0])],
        lambda x: x.setflags(write=False),
        lambda x: x.astype("U2"),
        lambda x: x.astype(np.longdouble),
        lambda x: np.insert(x, 0, 1),
        lambda x: np.vecdot(x, x),
    ],
)
def test_the_stand_in_has_cupys_gaps(gap):
    gap(np.arange(3))
    with pytest.raises((TypeError, ValueError, AttributeError, NotImplementedError)):
        gap(xp.arange(3))


def test_the_stand_in_wraps_indices_and_reduces_to_arrays():
    assert xp.arange(3)[xp.asarray([4, -4])].tolist() == [1, 2]
    assert isinstance(xp.arange(3).sum(), StrictArray)


def test_the_stand_in_keeps_the_first_of_two_writes():
    x = xp.zeros(2)
    x[xp.asarray([1, 1])] = xp.asarray([5, 6])
    assert x.tolist() == [0, 5]


def test_a_step_gets_blocks_and_the_driver_gets_numpy(strict):
    x, v, seen = strict.pack(VALUES), variables.Variable(1.0, device=strict), set()

    def step(passed):
        seen.update(map(type, [passed, x + 1, v.read(), collectives.all_reduce(1)]))
        assert_same(x.numpy(), VALUES[pdev.rank()])
        return {"block": passed * v, "host": np.arange(2), "captured": x, "text": np.array("a")}

    results = strict.run(step, x)
    strict.execute(lambda block: seen.add(type(block)), [x])
    assert seen == kinds_held(results["block"]) == kinds_held(results["host"]) == {StrictArray}
    for got, wanted in zip(strict.unpack(results), VALUES, strict=True):
        assert_same(got["block"], wanted)
        assert_same(got["captured"], wanted)
    assert_same(results["text"].numpy(), "a")
    assert_same(strict.concatenate(x), np.concatenate(VALUES))
    assert "[0, 1]" in repr(results["host"])


def test_a_step_cannot_change_what_the_device_holds(strict):
    x, v, kept = strict.pack(VALUES), variables.Variable(np.ones(2), device=strict), []

    def scribble(block):
        block[...] = v.read()[...] = -1
        v.assign_add(1)
        raise KeyError

    def keep_a_way_in():
        kept.append(block := xp.ones(2))
        v.assign(block)
        return block

    with pytest.raises(KeyError):
        strict.run(scribble, x)
    assert lists(strict, x) == [each.tolist() for each in VALUES]
    assert_same(v.numpy(), np.ones(2))
    result = strict.run(keep_a_way_in)
    for block in kept:
        block[...] = -1
    assert_same(result.numpy(), np.ones(2))
    assert_same(v.numpy(), np.ones(2))


def test_a_step_fails_if_its_kernels_do():
    class Failing(StrictComponent):
        def synchronize(self):
            if fails:
                raise RuntimeError("A kernel failed.")

    fails = False
    with pdev.ParallelDevice([StrictComponent(), Failing()]) as dev:
        v, fails = variables.Variable(1, device=dev), True
        with pytest.raises(RuntimeError, match="kernel"):
            v.assign(2)
        fails = False
        assert v.numpy() == 1


EAGER = {
    "host operand": (lambda x: x @ np.ones((4, 2)) + np.float32(2), []),
    "reduction": (lambda x: np.maximum.reduce(x, 1).sum(), []),
    "indexing": (lambda x: x[np.array([2, -3]), 1:].T, []),
    "missing function": (lambda x: np.insert(x, 1, 7, 0), ["insert"]),
    "missing method": (lambda x: np.minimum.accumulate(x), ["accumulate"]),
    "missing keyword": (lambda x: np.sum(x, where=x > 3), ["sum"]),
    "missing dtype": (lambda x: x.astype("U4").astype(float) + 1, ["astype"]),
}


@pytest.mark.parametrize("name", EAGER)
def test_an_eager_op_runs_on_the_host_only_if_it_must(strict, name):
    op, fallbacks = EAGER[name]
    result = op(strict.pack(VALUES))
    assert kinds_held(result) == {StrictArray}
    assert list(components_of(strict)[0].fallbacks) == fallbacks
    for got, value in zip(strict.unpack(result), VALUES, strict=True):
        assert_same(got, op(value))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: x[i],
        lambda x, i: x[None, ..., -i - 1],
        lambda x, i: x.take(i, 1),
        lambda x, i: np.take(x, i * 3),
        lambda x, i: np.take_along_axis(x, i[None], axis=1),
    ],
)
def test_an_index_out_of_range_raises(strict, op):
    x = strict.pack(VALUES)
    assert_same(
        strict.unpack(op(x, strict.replicate(np.array([0, 2]))))[0], op(VALUES[0], np.array([0, 2]))
    )
    with pytest.raises(IndexError):
        op(x, strict.replicate(np.array([0, 4])))


def test_execute_and_the_queue_take_numpys_functions():
    with strict_device(3, is_async=True) as dev:
        x = dev.pack(VALUES)
        for _ in range(20):
            x = np.minimum.accumulate(x + np.ones(4))
        [y] = dev.execute("insert", [x, 0, 5])
        assert kinds_held(y) == {StrictArray}
        assert lists(dev, y) == [[5, *(value[0] + 20).tolist() * 3] for value in VALUES]


def ring(x):
    collectives.send({"x": x}, (pdev.rank() + 1) % 3)
    return collectives.recv((pdev.rank() - 1) % 3, wait=False).result()


COLLECTIVES = {
    "all_reduce": lambda x: collectives.all_reduce({"a": x, "b": x.sum()}, "max"),
    "later": lambda x: collectives.all_reduce(x, "mean", wait=False).result(),
    "reduce_scatter": lambda x: collectives.reduce_scatter(x, axis=1),
    "scan": lambda x: collectives.scan(x, "prod"),
    "all_gather": lambda x: collectives.all_gather(x[: pdev.rank()]),
    "all_to_all": lambda x: collectives.all_to_all(
        x, counts=(x[0, :3] > 0) * 2 - (x[0, :3] > x[0, 1])
    ),
    "broadcast": lambda x: collectives.broadcast(x if pdev.rank() == 1 else None, 1),
    "scatter": lambda x: collectives.scatter(x.T, 2),
    "permute": lambda x: collectives.permute(x, [(0, 1), (1, 2)]),
    "messages": ring,
}


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_gives_what_it_does_on_the_host(devices, name, is_mixed):
    def step(x):
        result = COLLECTIVES[name](x)
        assert {type(leaf) for leaf in nests.leaves_of(result)} == {type(x)}
        return result

    items = [StrictComponent(), "CPU:1" if is_mixed else StrictComponent(), StrictComponent()]
    with pdev.ParallelDevice(items) as dev:
        got, wanted = (d.unpack(d.run(step, d.pack(VALUES))) for d in (dev, devices("threads", 3)))
    for pair in zip(nests.leaves_of(got), nests.leaves_of(wanted), strict=True):
        assert_same(*pair)


def test_a_collective_from_the_driver_is_profiled(strict):
    with pdev.profile(strict) as report:
        total = collectives.all_reduce(strict.pack(VALUES))
    assert_same(total.numpy(), sum(VALUES))
    assert kinds_held(total) == {StrictArray}
    assert "all_reduce" in str(report)


def test_our_own_steps_get_the_blocks_uncopied_and_exchange_pieces(strict):
    def shift(block):
        context, me = current("shift"), pdev.rank()
        assert block.block is record_of(x).parts[me]
        out = context.component.for_step(np.zeros((2, 4)))
        exchange_pieces({(me + 1) % 3: [block[2]]}, {(me - 1) % 3: [out[1]]}, False)
        return out

    x = strict.pack(VALUES)
    shifted, _ = strict._engine.run(RunWithNotes("shift", shift, (x,)))
    assert lists(strict, shifted) == [[[0] * 4, VALUES[r - 1][2].tolist()] for r in range(3)]


def test_variables_are_updated_without_the_host(strict):
    v = variables.Variable(strict.pack(VALUES), dtype="float32")
    v.assign_add(np.ones((3, 4)))
    strict.run(lambda x: v.assign_sub(x), strict.pack(VALUES))
    strict.run(lambda: v.assign(v * 2))
    v += 1
    assert not any(component.downloaded_bytes for component in components_of(strict))
    assert kinds_held(v.read()) == {StrictArray}
    assert_same(v.numpy(), np.full((3, 4), 3, "float32"))
    assert_same(strict.run(v.numpy).numpy(), v.numpy())


def test_a_variable_refuses_what_does_not_fit(strict):
    v = variables.Variable(np.int8([1, 2]), device=strict)
    with pytest.raises(errors.InvalidArgumentError, match="300 does not fit"):
        strict.run(lambda: v.assign(xp.asarray([1, 300])))
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        strict.run(lambda: v.assign_add(xp.ones(3, "int8")))
    assert_same(v.numpy(), np.int8([1, 2]))


def test_copies_that_differ_are_found(strict):
    v = variables.Variable(pdev.shard(np.ones(2), strict, None))
    assert_same(v.numpy(), np.ones(2))
    strict.run(lambda: v.assign_add(pdev.rank()))
    with pytest.raises(errors.InvalidArgumentError, match="differ"):
        v.read()


def test_a_lost_rank_is_healed(strict):
    v = variables.Variable(VALUES[0].T, device=strict)
    kill(strict, 1)
    assert strict.recover(heal=[v]) == [1]
    assert kinds_held(v.read()) == {StrictArray}
    assert_same(v.numpy(), VALUES[0].T)


def state_on(dev, scale):
    return {
        "mirrored": variables.Variable(VALUES[0] * scale, device=dev),
        "own": variables.Variable(dev.pack(VALUES) * scale),
        "sharded": variables.Variable(pdev.shard(VALUES[1] * scale, dev, 1)),
        "dates": variables.Variable(np.array([5 * scale], "M8[D]"), device=dev),
    }


@pytest.mark.parametrize("wait", [True, False])
def test_a_checkpoint_is_the_same_as_the_hosts(strict, devices, tmp_path, wait):
    host = devices("threads", 3)
    saved = variables.save(tmp_path / "strict", state_on(strict, 1), wait=wait)
    fingerprint = saved if wait else saved.result()
    assert fingerprint == variables.save(tmp_path / "host", state_on(host, 1))
    variables.restore(tmp_path / "host", state := state_on(strict, 0))
    assert kinds_held(state["mirrored"].read()) == kinds_held(state["own"].read()) == {StrictArray}
    assert variables.save(tmp_path / "again", state) == fingerprint


def test_what_needs_more_than_threads_is_refused(strict):
    with pytest.raises(errors.UnimplementedError, match="only on threads"):
        pdev.ParallelDevice([StrictComponent()], backend=pdev.Simulator("h100"))
    with pytest.raises(errors.UnimplementedError):
        strict.resize(2)
