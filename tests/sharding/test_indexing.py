"""Reading and writing with every kind of index, beside NumPy."""

import operator
import warnings

import numpy as np
import pytest
from expressions import MESH, random_spec
from helpers import assert_same

import parallel_device as pdev
from parallel_device._base.boxes import slices_of
from parallel_device._functions.table import describe
from parallel_device._rank.commands import CopyOff
from parallel_device._rank.handles import record_of
from parallel_device._sharding.array import tiled_of
from parallel_device._sharding.dispatch import apply_rule
from parallel_device._sharding.rules import picking, writing
from parallel_device._sharding.rules.writing import plan_write

KINDS = IndexError, TypeError, OverflowError, ValueError
UFUNCS = [None, None, None, np.add, np.subtract, np.maximum, np.negative, np.floor_divide]


class Case:
    """A random array, index and value, as NumPy gets them and as we do."""

    def __init__(self, seed, dev, mesh):
        self.rng, self.dev, self.mesh = np.random.default_rng(seed), dev, mesh
        shape = self.rng.choice(7, self.pick(0, 1, 1, 2, 2, 2, 3, 3, 4), p=[0.04] + [0.16] * 6)
        self.host = self.numbers(shape)
        self.x = self.sharded(self.host)
        self.index = self.some_index()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def numbers(self, shape):
        return self.rng.integers(1, 99, shape).astype(self.pick("int8", "int64", "float64"))

    def sharded(self, array):
        """Often with uneven or empty blocks, as slicing leaves them."""
        before = self.pick(0, 0, 1, 5) if array.ndim else 0
        padded = np.pad(array, (before, 0)) if before else array
        x = pdev.shard(padded, self.dev, random_spec(self.rng, array.ndim, self.mesh))
        return tiled_of(x[(slice(before, None),) * array.ndim] if before else x)

    def in_some_form(self, item):
        if type(item) is tuple:
            return tuple(map(self.in_some_form, item))
        if not isinstance(item, np.ndarray):
            return item
        return self.pick(self.sharded, self.sharded, np.asarray)(item)

    def some_index(self):
        rng, lengths, items = self.rng, list(self.host.shape), []
        count = self.pick(0, 1, 2, 3, 5, 9, 9)
        while lengths and (not items or rng.random() < 0.8):
            reach = lengths[0] + (rng.random() < 0.04)
            shape = self.pick((count,), (count,), (1,), (2, 1), (2, count), (1, 3, count), ())
            integers = rng.integers(-reach, max(reach, 1), shape).astype(self.pick("i1", "i8"))
            mask = rng.random(lengths[: self.pick(1, 1, 2, 4)]) < self.pick(0.2, 0.6, 1)
            bounds = self.pick(None, None, 1, -2), self.pick(None, None, 4), self.pick(1, 2, -1, -2)
            item = self.pick(
                *[integers, integers, integers.tolist(), mask, mask, slice(*bounds), slice(None)],
                self.pick(0, -1, None, ..., True, False, np.array(True), slice(*bounds)),
            )
            items.append(item)
            if item is ...:
                del lengths[:-1]
            elif item is not None and np.asarray(item).dtype != bool:
                del lengths[0]
            elif item is mask:
                del lengths[: mask.ndim]
        return items[0] if len(items) == 1 and rng.random() < 0.5 else tuple(items)

    def some_value(self, ufunc):
        picked = outcome(operator.getitem, self.host, self.index)
        shape = (2,) if isinstance(picked, type) else picked.shape
        squashed = [self.pick(n, 1) for n in shape]
        if ufunc is None and self.rng.random() < 0.1:  # On extra axes, ufunc.at follows no rule.
            return self.numbers((1, *shape))
        value = self.numbers(self.pick(*[shape] * 5, squashed, shape[1:], (3,)[: len(shape)]))
        return self.pick(*[value] * 6, value.tolist() if value.size else value, 3, 2.5, 300)


def outcome(fn, *args):
    try:
        with warnings.catch_warnings(action="ignore"):
            return fn(*args)
    except KINDS as error:
        return next(kind for kind in KINDS if isinstance(error, kind))


def written(array, index, value, ufunc=None):
    if isinstance(array, pdev.ShardedArray):
        index = tuple(map(tiled_of, index)) if type(index) is tuple else tiled_of(index)
        return pdev.ShardedArray(plan_write(tiled_of(array), index, tiled_of(value), ufunc)(False))
    array = array.copy()
    if ufunc is None:
        array[index] = value
    else:
        ufunc.at(array, index, *[value][: ufunc.nin - 1])
    return array


def assert_blocks(x, expected):
    """Every rank's block is right, copies included."""
    assert x.shape == np.shape(expected)
    blocks = x.engine.run(CopyOff(np.array, (x.tensor,)))
    for block, box in zip(blocks, x.tiling.boxes(), strict=True):
        assert_same(block, np.asarray(expected)[slices_of(box)])


def check_read(case):
    wanted = outcome(operator.getitem, case.host, case.index)
    got = outcome(operator.getitem, case.x, case.in_some_form(case.index))
    if isinstance(wanted, type):
        assert got is wanted
        return False
    assert_blocks(got, wanted)
    return True


def check_write(case):
    ufunc = case.pick(*UFUNCS)
    value = None if ufunc is np.negative else case.some_value(ufunc)
    wanted = outcome(written, case.host, case.index, value, ufunc)
    write = outcome(plan_write, case.x, *case.in_some_form((case.index, value)), ufunc)
    if isinstance(wanted, type):
        has_bad_index = isinstance(outcome(operator.getitem, case.host, case.index), type)
        assert write is wanted or (has_bad_index and write in KINDS)  # Of two mistakes, either.
        return False
    steps = case.x.engine.backend.steps
    result = outcome(write, False)
    assert (case.x.engine.backend.steps - steps, result.tiling) == (1, case.x.tiling)
    assert_blocks(result, wanted)
    assert_blocks(case.x, case.host)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_read, check_write])
@pytest.mark.parametrize(("ranks", "mesh"), [(3, None), (4, MESH)])
def test_random_indices(devices, monkeypatch, check, ranks, mesh):
    dev, answers = devices("threads", ranks, **({"mesh": mesh} if mesh else {})), 0
    for seed in range(120):
        # Half of the time, even a few points are sent to their owners.
        for module in (picking, writing):
            monkeypatch.setattr(module, "LARGE_ELEMENTS", 2048 * (seed % 2))
        try:
            answers += check(Case([ranks, seed], dev, mesh))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert answers > 80


N = 2**15
SHUFFLE = np.random.default_rng(0).permutation(N).astype("int16")
VECTOR, ROWS = SHUFFLE * 1.0, np.argsort(SHUFFLE[:180])


def test_abstract_labels_pick_along_a_split_axis(devices):
    dev = devices("simulator", 2)
    logits = pdev.shard(pdev.abstract((400, 8)), dev, 1)
    labels = pdev.shard(pdev.abstract((400, 1), int), dev)
    assert np.take_along_axis(logits, labels, 1).local.shapes == [(200, 1)] * 2


def test_fields(devices):
    whole = np.zeros(5, [("id", "i1"), ("at", "f8", 2), ("name", "U3")])
    whole["id"] = range(5)
    x = pdev.shard(whole, devices("threads", 3))
    for index, value in [
        ("at", np.arange(10).reshape(5, 2)),
        (["name", "id"], ("fig", 7)),
        ([4, 0], [(9, (1, 2), "a"), (8, (3, 4), "b")]),
    ]:
        assert_same(written(x, index, value)[index].numpy(), written(whole, index, value)[index])
    assert written(x, "id", 2, np.add)["id"].tolist() == [2, 3, 4, 5, 6]
    with pytest.raises(ValueError, match="no field"):
        x["age"]


def test_a_host_array_with_a_split_index(devices):
    indices = tiled_of(pdev.shard(SHUFFLE, devices("threads", 3)))
    for table in [ROWS, VECTOR]:  # One is small enough for each rank to have it.
        found = apply_rule(describe(np.take), (table, indices), {"mode": "clip"})
        assert found.tiling == indices.tiling
        assert_blocks(found, table.take(SHUFFLE, mode="clip"))


def test_usual_calls_take_few_steps_and_writes_need_no_copy(devices):
    dev = devices("threads", 3)
    x = tiled_of(pdev.shard(VECTOR, dev)) + 0
    mask, memory = x > 99, record_of(x.tensor).parts[0]
    values = -x[mask]
    for call, steps in [
        (lambda: x[mask], 1),
        (lambda: x[[5, -1]], 1),
        (lambda: plan_write(x, mask, values)(True), 2),
        (lambda: plan_write(x, mask, 0)(True), 1),
        (lambda: plan_write(x, [5, -1], [1, 2], np.add)(True), 1),
    ]:
        before = dev._engine.backend.steps
        result = call()
        assert dev._engine.backend.steps - before <= steps
    assert np.shares_memory(record_of(result.tensor).parts[0], memory)
    assert_blocks(result, written(np.where(VECTOR > 99, 0, VECTOR), [5, -1], [1, 2], np.add))


def test_a_negative_integer_power_is_refused_before_the_write(devices):
    x = tiled_of(pdev.shard(np.arange(4), devices("threads", 3)))
    with pytest.raises(ValueError, match="negative"):
        plan_write(x, x, x - 1, np.power)
