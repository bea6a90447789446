"""The sharding rules, and their random programs, on blocks that are not NumPy's arrays."""

import warnings

import numpy as np
import pytest
import test_indexing as indexing
import test_ordering as ordering
import test_structure as structure
from expressions import EXPRESSIONS, MESH
from helpers import assert_same
from strict import StrictArray, components_of, strict_device
from test_arguments import FUNCTIONS, differences
from test_sharding import check_random_expressions

import parallel_device as pdev
from parallel_device import P, collectives, errors
from parallel_device._rank.handles import record_of
from parallel_device._sharding.array import tiled_of
from parallel_device._sharding.files import npy, reading
from parallel_device._sharding.rules import picking, writing

MATRIX = np.random.default_rng(0).normal(size=(64, 48))


@pytest.fixture
def strict():
    with strict_device(4, mesh=MESH) as dev:
        yield dev


@pytest.fixture
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("rounds", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_random_expressions(strict, rounds):
    check_random_expressions(strict, MESH, range(rounds * len(EXPRESSIONS)))


@pytest.mark.parametrize("count", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_every_rule_gives_what_numpy_gives_or_refuses(strict, count):
    seeds = range(0, 2 * count, 2)  # The odd ones are for the fused engine.
    outcomes = [differences(strict, MESH, name, seeds) for name in sorted(FUNCTIONS)]
    assert not [problem for found, _ in outcomes for problem in found]
    assert sum(results for _, results in outcomes) > 0.5 * count * len(FUNCTIONS)


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("check", [indexing.check_read, indexing.check_write])
def test_random_indices(strict, monkeypatch, check, count):
    answers = 0
    for seed in range(count):
        # Half of the time, even a few points are sent to their owners.
        for module in (picking, writing):
            monkeypatch.setattr(module, "LARGE_ELEMENTS", 2048 * (seed % 2))
        answers += check(indexing.Case(seed, strict, MESH))
    assert answers > 0.4 * count


@pytest.mark.slow
@pytest.mark.parametrize("name", ordering.CALLS)
def test_ordering_large_arrays(strict, name):
    whole, call = ordering.CALLS[name]
    ordering.check(call(pdev.shard(whole, strict)), call(whole))


@pytest.mark.slow
@pytest.mark.parametrize("name", structure.CALLS)
def test_restructuring_large_arrays(strict, name):
    whole, call = structure.CALLS[name]
    got = call(pdev.shard(whole, strict), lambda other: pdev.shard(other, strict))
    structure.check(got, call(whole, lambda other: other))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.where(x > 0, np.exp(x), np.arange(48)),
        lambda x: (x - x.mean(0)) / x.std(),
        lambda x: x.max() + x.argmin() + (x > 1).any(0),
        lambda x: x @ np.ones((48, 2)),
        lambda x: np.cumsum(x, 0),
        lambda x: x[x > 0],
        lambda x: np.triu(x)[3:, ::2].T,
    ],
)
def test_only_partial_results_come_to_the_host(strict, call):
    result = call(pdev.shard(MATRIX, strict))
    for component in components_of(strict):
        assert not component.fallbacks
        assert component.downloaded_bytes < MATRIX.nbytes / 16
    assert {type(part) for part in record_of(tiled_of(result).tensor).parts} == {StrictArray}
    np.testing.assert_allclose(result.numpy(), call(MATRIX), 1e-9, strict=True)


@pytest.mark.parametrize("dtype", ["U3", "M8[D]", "longdouble"])
def test_other_dtypes_stay_on_the_host(strict, dtype):
    def call(x):
        x = x.astype(dtype)
        return np.unique(x[np.argsort(x, stable=True)][x != x[0]])

    whole = np.arange(40) * 7 % 11
    assert_same(call(pdev.shard(whole, strict)).numpy(), call(whole))


def test_the_last_of_two_writes_to_an_element_stays(strict):
    x = tiled_of(pdev.shard(np.zeros(4, int), strict))
    y = writing.plan_write(x, np.array([1, -3, 2]), np.array([5, 6, 7]), None)(False)
    assert_same(y.numpy(), [0, 6, 7, 0])


def test_a_private_block_is_written_in_place(strict):
    x = tiled_of(pdev.shard(np.arange(8), strict))
    y = writing.plan_write(x, np.array([1, 6]), 1, np.subtract)(True)
    assert_same(y.numpy(), [0, 0, 2, 3, 4, 5, 5, 7])
    assert_same(x.numpy(), y.numpy())


def test_shard_map_gets_blocks_and_checks_copies(strict):
    def total(block):
        assert isinstance(block, StrictArray)
        return collectives.all_reduce(block.sum(0), group="data")

    x = pdev.shard(MATRIX, strict, P("data", "model"))
    result = pdev.shard_map(total, P("data", "model"), P("model"))(x)
    np.testing.assert_allclose(result.numpy(), MATRIX.sum(0))
    with pytest.raises(errors.InvalidArgumentError, match="differs"):
        pdev.shard_map(lambda block: block, P("data", "model"), P("data"))(x)


@pytest.mark.parametrize("by_ranks", [True, False])
def test_files_are_written_and_read(strict, tmp_path, by_ranks):
    x, path = tiled_of(pdev.shard(MATRIX, strict, P("model", "data"))), tmp_path / "x.npy"
    with path.open("wb") as file:
        if by_ranks:
            npy.write_to_path(x, False, path, "x")
        else:
            npy.write_to_file(x, False, file)
    assert_same(np.load(path), MATRIX)
    with path.open("rb") as file:
        y = reading.read(x.engine, npy.array_in(file, path if by_ranks else None, 1000), x.tiling)
    assert {type(part) for part in record_of(y.tensor).parts} == {StrictArray}
    assert_same(y.numpy(), MATRIX)
