"""Reshapes, fields and other dtypes are views of a split array, and cost no more than they must."""

import itertools
import random
import tracemalloc

import numpy
import pytest
from helpers import assert_same
from strict import strict_device

import parallel_device as pdev
import parallel_device.numpy as np

RECORD = numpy.dtype([("a", "i4"), ("pair", "i2", (2,)), ("b", [("c", "i4"), ("d", "u4")])])
VIEWS = [
    *["[1:]", "[::-1]", "[..., ::2]", "[:2]", "[-1, ...]", "[..., 1:3]", "[None]", ".T"],
    *[".reshape(-1)", ".reshape(-1, 2)", ".reshape(3, -1)", ".reshape(2, -1, 2)", ".ravel()"],
    *["['a']", "['pair']", "['b']", "['d']", "[['b', 'a']]", ".real", ".imag"],
    *[".view('i4')", ".view('u8')", ".view('c8')"],
]


def run_random_views(seed):
    """Each line runs on both sides. Values stay small, so that as floats none is a NaN."""
    choose = random.Random(seed).choice
    first = numpy.zeros(choose([(48,), (8, 6), (4, 3, 4)]), choose([RECORD, "i4", "c8"]))
    sides, names, lines = [{"x0": first}, {"x0": np.array(first)}], ["x0"], []
    for number in range(1, 60):
        name = choose([*names, *names[-1:] * 4])
        place = tuple(choose(range(max(n, 1))) for n in sides[0][name].shape)
        new, value = f"x{number} = {name}{choose(VIEWS)}", number % 100
        writes = [f"{name}[{place}] = {value}", f"{name}{choose(VIEWS)}[...] = {value}"]
        reads = [f"seen = {name}[{place}].tobytes()", f"seen = {name}.tobytes()"]
        line = choose([new, new, new, *writes, choose(reads)])
        if line in reads and sides[0][name].dtype.names:
            line = f"seen = repr({name}[{place}])"
        try:
            exec(line, sides[0])
        except (ValueError, IndexError, KeyError, TypeError):
            continue
        lines.append(line)
        exec(line, sides[1])
        assert sides[1].get("seen") == sides[0].get("seen"), "\n".join(lines)
        names += [f"x{number}"] * (line is new and type(sides[0][f"x{number}"]) is numpy.ndarray)
    assert sides[1]["x0"].tobytes() == first.tobytes(), "\n".join(lines)


def test_writes_through_any_chain_of_views_reach_every_other(splitting):
    for seed in range(12):
        run_random_views(seed)


@pytest.mark.slow
@pytest.mark.every_backend
def test_chains_of_views_where_the_driver_cannot_reach_the_blocks(splitting):
    run_random_views(100)
    with strict_device(2) as dev, pdev.default_device(dev, min_shard_bytes=0):
        run_random_views(101)


def test_views_of_any_form_know_whether_they_overlap(splitting):
    def overlaps(np):
        x = np.zeros(48, RECORD)
        views = x[::2], x[1::2]["a"], x["a"][:3], x["b"][2:4], x.reshape(6, 8)[:, 1], x.view("u8")
        pairs = itertools.combinations(views, 2)
        return [(np.shares_memory(*pair), np.may_share_memory(*pair)) for pair in pairs]

    assert overlaps(np) == overlaps(numpy)


def memory_of(work):
    """The bytes that its result keeps, and the peak."""
    tracemalloc.start()
    try:
        _ = work()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "link",
    [
        lambda x, turn: x.reshape(-1, 12)[1:].ravel(),
        lambda x, turn: x.reshape(-1, 12)[1:].reshape(-1, [2, 3, 4, 6][turn % 4]),
        lambda x, turn: x.reshape(-1).view("i4")[24:].view("f8"),
    ],
)
def test_a_chain_of_views_keeps_a_few_copies_however_long_it_is(splitting, link):
    def consume():
        x = np.zeros((1000, 120))
        for turn in range(8):
            x = link(x, turn)
            x[1:] += 1
            x.sum()
        return x

    assert memory_of(consume)[0] < 6 * 960_000


def test_views_that_a_write_has_made_stale_keep_no_copy(splitting):
    def write_through_each():
        x = np.zeros(120_000)
        views = [x.reshape(-1, width) for width in (2, 3, 4, 5, 6, 8, 10, 12)]
        for view in views:
            view += 1
            view.sum()
        return views

    assert memory_of(write_through_each)[0] < 3 * 960_000


@pytest.mark.parametrize(
    ("dtype", "part"),
    [
        (RECORD, lambda x: x["a"]),
        (RECORD, lambda x: x["b"]["d"]),
        (RECORD, lambda x: x["pair"]),
        ("c16", lambda x: x.imag),
        ("c16", lambda x: x.reshape(-1, 4)),
    ],
)
def test_a_small_write_to_a_part_copies_nothing_large(splitting, dtype, part):
    x, expected = pdev.block_until_ready(np.zeros(400_000, dtype)), numpy.zeros(400_000, dtype)

    def write(x):
        for turn in range(3):
            part(x)[turn] = 5
            part(x)[turn : turn + 4] += 1
        return x[0]

    assert memory_of(lambda: write(x))[1] < x.nbytes / 10
    write(expected)
    assert_same(x.numpy(), expected)


def test_a_whole_field_is_written_in_place(splitting):
    x = pdev.block_until_ready(np.zeros(1_000_000, RECORD))

    def write():
        x["a"] = 3
        return x[7]["a"]

    assert memory_of(write)[1] < x.nbytes / 2
    assert x["a"].sum() == 3_000_000
