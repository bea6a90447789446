import collections
import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, assert_usable, lists, make_device

import parallel_device as pdev
from parallel_device import collectives, errors
from parallel_device._rank.waits import Waits

pytestmark = pytest.mark.every_backend

NUMBER_TYPES = [*dict.fromkeys(map(np.dtype, "?bBhHiIlLefdgFDG")), np.dtype(ml_dtypes.bfloat16)]
OPS = ["sum", "mean", "prod", "min", "max"]


def numpy_reduction(op, arrays):
    stacked = np.stack(arrays)
    if stacked.dtype in (np.float16, ml_dtypes.bfloat16):
        return getattr(np, op)(stacked.astype(np.float32), axis=0).astype(stacked.dtype)
    return getattr(np, op)(stacked, axis=0)


@pytest.mark.parametrize("op", OPS)
def test_all_reduce_is_numpy_over_the_stack_for_every_number_type(quad, op):
    rng = np.random.default_rng(0)
    nests = [[rng.integers(1, 8, (2, 3)).astype(dtype) for dtype in NUMBER_TYPES] for _ in range(4)]
    for result in quad.unpack(collectives.all_reduce(quad.pack(nests), op)):
        for index, actual in enumerate(result):
            assert_same(actual, numpy_reduction(op, [nest[index] for nest in nests]))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_spreads_in_either_order(devices, setting, op, dtype):
    dev = devices(setting, 2)
    values = [np.array([1, np.nan, 3], dtype), np.array([1, 2, 3], dtype)]
    for ordered in [values, values[::-1]]:
        assert_same(collectives.all_reduce(dev.pack(ordered), op).numpy(), values[0])


def test_short_floats_accumulate_in_float32_and_round_once(quad):
    big = quad.replicate(np.float16(40000))
    assert_same(collectives.all_reduce(big, "mean").numpy(), np.float16(40000))
    values = quad.pack(np.array([256, 1, 1, 0], ml_dtypes.bfloat16))
    assert float(collectives.all_reduce(values)) == 258


def test_dicts_match_by_key(devices, setting):
    dev = devices(setting, 2)

    def step():
        mine = {"b": 20, "a": 2} if pdev.rank() else {"a": 1, "b": 10}
        return collectives.all_reduce(mine)

    assert dev.unpack(dev.run(step)) == [{"a": 3, "b": 30}] * 2


def test_scalars_are_gathered_in_the_groups_order(quad):
    assert collectives.all_gather(quad.device_ids).tolist() == [0, 1, 2, 3]
    backwards = quad.run(lambda: collectives.all_gather(pdev.rank(), group=[3, 2, 1, 0]))
    assert backwards.tolist() == [3, 2, 1, 0]


def test_mesh_axes_are_groups(quad):
    ids = quad.device_ids
    assert lists(quad, collectives.all_reduce(ids, group="model")) == [1, 1, 5, 5]
    assert lists(quad, collectives.all_gather(ids, group="data")) == [[0, 2], [1, 3]] * 2
    assert collectives.all_gather(ids, group=("model", "data")).tolist() == [0, 2, 1, 3]
    assert lists(quad, collectives.broadcast(ids, root=1, group="data")) == [2, 3, 2, 3]
    where = quad.run(lambda: (pdev.rank("data"), pdev.rank("model"), pdev.size("data")))
    assert quad.unpack(where) == [(0, 0, 2), (0, 1, 2), (1, 0, 2), (1, 1, 2)]


def test_a_sum_over_part_of_the_mesh_is_still_a_piece(quad):
    with pytest.raises(errors.InvalidArgumentError, match="comes from split"):
        float(collectives.all_reduce(quad.split(np.ones(8)).sum(), group="data"))


def test_the_other_collectives_from_the_driver(quad):
    rows = quad.split(np.arange(5))
    assert collectives.all_gather(rows).tolist() == [0, 1, 2, 3, 4]
    scattered = collectives.reduce_scatter(quad.replicate(np.arange(3)))
    assert lists(quad, scattered) == [[0], [4], [8], []]
    shifted = collectives.permute(rows, ((r, r + 1) for r in range(3)))
    assert lists(quad, shifted) == [[0, 0], [0, 1], [2], [3]]
    counts = quad.pack(np.array([[0, 1, 0, 1], [1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]]))
    assert lists(quad, collectives.all_to_all(rows, counts=counts)) == [[2, 3], [0], [], [1, 4]]


def test_only_the_root_of_a_broadcast_needs_a_value(quad):
    def step():
        return collectives.broadcast({"a": [np.arange(2), 1.5]} if pdev.rank() == 2 else None, 2)

    for result in quad.unpack(quad.run(step)):
        assert (result["a"][0].tolist(), result["a"][1]) == ([0, 1], 1.5)


def test_messages_keep_their_order_tags_and_contents(quad):
    def step():
        right, left = (pdev.rank() + 1) % 4, (pdev.rank() - 1) % 4
        buffer = np.full(20_000, pdev.rank())
        for tag in [0, "other", 0]:
            collectives.send({"x": buffer}, right, tag=tag)
            buffer += 10
        collectives.send(7, pdev.rank())
        got = [collectives.recv(left, tag=tag)["x"] for tag in ["other", 0, 0]]
        got[0] += 0  # It is writable.
        return [x[0] - left for x in got], collectives.recv(pdev.rank())

    assert quad.unpack(quad.run(step)) == [([10, 0, 20], 7)] * 4


def test_a_barrier_waits_for_every_rank(quad, signal):
    arrived = [signal() for _ in range(4)]

    def step():
        arrived[pdev.rank()].set()
        collectives.barrier()
        return all(event.is_set() for event in arrived)

    assert quad.run(step)


@pytest.mark.parametrize("length", [3, 300_000])
def test_results_are_the_callers_own_and_inputs_free_to_change(quad, length):
    def step():
        for turn in range(3):
            for collective in [collectives.all_reduce, collectives.broadcast]:
                mine = np.full(length, turn)
                result = collective(mine)
                mine[:] = -1
                result += pdev.rank()
                collectives.barrier()
                scale = 4 if collective is collectives.all_reduce else 1
                assert (result == scale * turn + pdev.rank()).all()
        return True

    assert quad.run(step)


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "every other": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "plain": lambda x: x,
}


@pytest.mark.parametrize("shape", [(700_001,), (2, 350_001), (41, 3, 5003)])
def test_large_inputs_may_lie_differently_in_memory_on_each_rank(quad, shape):
    def step():
        whole = np.arange(np.prod(shape), dtype="int32").reshape(shape)
        x = list(LAYOUTS.values())[pdev.rank()](whole)
        assert_same(collectives.all_reduce(x), 4 * whole.astype(int))
        assert_same(collectives.all_reduce([x], "max", group="data")[0], whole)
        piece = np.array_split(whole, 4, -1)[pdev.rank()]
        assert_same(collectives.reduce_scatter(x, "min", -1), piece)
        return x

    x = quad.run(step)
    assert_same(collectives.all_reduce(x, "max").numpy(), x.numpy())


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.slow
def test_a_collective_needs_its_result_and_a_fixed_buffer(devices, real_backend, layout):
    calls = [
        collectives.all_reduce,
        lambda x: collectives.all_reduce(x, "mean"),
        lambda x: collectives.reduce_scatter(x, axis=1),
        lambda x: collectives.all_gather(x, axis=1),
        lambda x: collectives.all_to_all(x, 1, 0),
        collectives.broadcast,
        lambda x: collectives.permute(x, [(0, 1)]),
    ]
    sharing = 2 if real_backend == "threads" else 1

    def extra_bytes(call):
        x = LAYOUTS[layout](np.ones((2048, 2048), "float32"))
        collectives.barrier()
        tracemalloc.start()
        collectives.barrier()
        result = call(x)
        collectives.barrier()
        peak = tracemalloc.get_traced_memory()[1]
        collectives.barrier()
        tracemalloc.stop()
        return peak / sharing - result.nbytes

    dev = devices(real_backend, 2)
    for call in calls:
        assert 0 <= max(dev.unpack(dev.run(extra_bytes, call))) < 4 * 2**20


def test_a_broadcast_keeps_the_users_named_tuple(quad):
    Pair = collections.namedtuple("Pair", "first second")

    def step():
        pair = collectives.broadcast(None if pdev.rank() else Pair(1, np.arange(3)))
        return isinstance(pair, Pair), pair.second

    assert lists(quad, quad.run(step)[0]) == [True] * 4


def reduced_three_ways(op, dtype):
    rng = np.random.default_rng(pdev.rank())
    real, imaginary = rng.normal(size=(2, 300_001))
    x = (real + 1j * imaginary if dtype == "F" else real).astype(dtype)
    x[:40] = np.where(rng.random(40) < 0.5, 0.0, -0.0)
    whole = collectives.all_reduce(x, op)
    batched = np.concatenate(collectives.all_reduce(np.split(x, [1, 8, 41, 42, 5000]), op))
    singly = np.array([collectives.all_reduce(value, op) for value in x[30:50]])
    scattered = collectives.all_gather(collectives.reduce_scatter(x, op))
    assert whole.tobytes() == batched.tobytes() == scattered.tobytes()
    assert whole[30:50].tobytes() == singly.tobytes()
    return whole.view(np.uint8)


@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", "f"), ("mean", "e"), ("prod", "F"), ("max", "f")]
)
def test_bits_do_not_depend_on_rank_batching_or_backend(quad, setting, devices, op, dtype):
    bits = quad.run(reduced_three_ways, op, dtype).numpy()
    if setting == "ray":
        assert_same(bits, devices("threads", 4).run(reduced_three_ways, op, dtype).numpy())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: collectives.all_reduce(x, "avg"), "Unknown op 'avg'"),
        (lambda x: collectives.all_reduce(x.astype(str)), "Cannot take the sum"),
        (lambda x: collectives.all_reduce(x, group="rows"), "no mesh axis 'rows'"),
        (lambda x: collectives.all_reduce(x, group=("data", "data")), "twice"),
        (lambda x: collectives.all_reduce(x, group=[0, 1, 2, 3, 3]), "group"),
        (lambda x: collectives.all_reduce(x, group=[0, 1, 2, 3, 4]), "group"),
        (lambda x: collectives.all_reduce(x, group=[0]), "group"),
        (lambda x: collectives.all_gather(x, axis=1), "axis 1 is out of range"),
        (lambda x: collectives.reduce_scatter(x[0]), "axis 0 is out of range"),
        (lambda x: collectives.all_to_all(x, counts=[1, 1, 1, 2]), "add up to 5"),
        (lambda x: collectives.all_to_all(x, counts=[4]), "needs 4 lengths"),
        (lambda x: collectives.broadcast(x, root=2, group="data"), "0 to 1, but got 2"),
        (lambda x: collectives.permute(x, [(0, 1), (2, 1)]), "destination twice"),
        (lambda x: collectives.permute(x, [(0, -1)]), "0 to 3, but got -1"),
        (lambda x: collectives.permute(x, [0, 1]), "pairs must hold"),
    ],
)
def test_bad_arguments_are_named(quad, call, cause):
    x = quad.replicate(np.ones(4))
    for attempt in [lambda: call(x), lambda: quad.run(call, x)]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            attempt()
    assert_usable(quad)


def test_outside_a_step_a_collective_needs_a_tensor():
    with pytest.raises(errors.FailedPreconditionError, match="needs a ParallelTensor"):
        collectives.all_reduce(np.ones(2))


@pytest.mark.parametrize("lengths", [[12_000], [13_000], [2**17], [2**17] * 2, [1000] * 200])
def test_messages_of_any_size_arrive_whole_and_writable(quad, lengths):
    def arrays_of(rank):
        return [np.arange(length) + rank + index for index, length in enumerate(lengths)]

    def step():
        collectives.send(arrays_of(pdev.rank()), (pdev.rank() + 1) % 4)
        source = (pdev.rank() - 1) % 4
        pairs = zip(collectives.recv(source), arrays_of(source), strict=True)
        return all(got.flags.writeable and np.array_equal(got, sent) for got, sent in pairs)

    assert quad.run(step)


def test_a_mismatched_broadcast_fails_even_if_the_odd_rank_falls_silent(
    devices, signal, once_blocked, fault_found, monkeypatch
):
    others_wait, never, stall = once_blocked(0, 1), signal(), Waits.stall

    def stall_in_turn(context, call):
        if context.rank:
            (fault_found if context.rank == 1 else never).wait()
        stall(context, call)

    def step():
        if pdev.rank() == 2:
            others_wait.wait()
        collectives.broadcast(1.0 if pdev.rank() == 2 else 1)

    monkeypatch.setattr(Waits, "stall", stall_in_turn)
    with pytest.raises(errors.CollectiveMismatchError, match=r"rank 2: +was not seen"):
        devices("threads", 3).run(step)


@pytest.mark.slow
def test_a_thousand_ranks():
    with make_device("threads", 1000) as dev:
        assert int(dev.run(lambda: collectives.all_reduce(pdev.rank()))) == 499_500
        with pytest.raises(errors.CollectiveMismatchError) as mismatch:
            dev.run(lambda: collectives.all_reduce(np.ones(1 + pdev.rank() % 97)))
        with pytest.raises(errors.DeadlockError) as deadlock:
            dev.run(lambda: pdev.rank() % 3 and collectives.barrier())
    assert len(str(mismatch.value)) < 1500
    assert len(str(deadlock.value)) < 1500


def test_each_node_sends_under_twice_the_buffer(devices, cluster):
    from parallel_device._backends.ray.exchange.wires.tcp import TcpWire

    def bytes_sent():
        put, sent = TcpWire.put, []

        def counting_put(self, key, check, head, blocks=()):
            sent.extend(block.nbytes for block in blocks)
            put(self, key, check, head, blocks)

        TcpWire.put = counting_put
        try:
            collectives.all_reduce(np.ones(1_000_000, np.float32))
        finally:
            del TcpWire.put
        return sum(sent)

    quad = devices("two nodes", 4, mesh={"data": 2, "model": 2})
    assert lists(quad, quad.run(bytes_sent)) == [4_000_000, 4_000_000, 0, 0]
    one_node = devices("ray", 4, mesh={"data": 2, "model": 2})
    assert lists(one_node, one_node.run(bytes_sent)) == [0, 0, 0, 0]


def test_strings_of_different_lengths_move(quad):
    names = ["ann", "beatrix", "", "cy"]

    def step():
        own = names[pdev.rank()]
        gathered = collectives.all_gather({"name": own, "bytes": own.encode()})["name"]
        dealt = collectives.all_to_all(np.array([own] * 4))
        return gathered, dealt, collectives.broadcast(own, 1), collectives.permute(own, [(1, 2)])

    gathered, dealt, roots, shifted = quad.run(step)
    assert gathered.tolist() == dealt.tolist() == names
    assert (roots.item(), lists(quad, shifted)) == ("beatrix", ["", "", "beatrix", ""])


def test_keys_are_never_matched_by_their_repr_alone(dev):
    @dataclasses.dataclass(frozen=True)
    class Layer:
        number: int = dataclasses.field(repr=False)

    def total(nest):
        return dev.run(lambda: sum(collectives.all_reduce(nest(pdev.rank())).values()))

    assert int(total(lambda rank: {Layer(0): 1})) == 2
    with pytest.raises(errors.InvalidArgumentError, match="two keys print alike"):
        total(lambda rank: {Layer(rank): 1, Layer(1 - rank): 100})
    with pytest.raises(errors.CollectiveMismatchError, match="not equal on all"):
        total(lambda rank: {Layer(rank): 1})
