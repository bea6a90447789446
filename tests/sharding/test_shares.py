"""No rank holds much more than its share of a large array."""

import numpy as np
import pytest
from expressions import MESH
from test_indexing import ROWS, SHUFFLE, VECTOR, N, assert_blocks, written

import parallel_device as pdev
from parallel_device import P
from parallel_device._sharding.array import tiled_of

SQUARE, TWO_ROWS = VECTOR[: 180 * 180].reshape(180, 180), (SHUFFLE // 3).reshape(2, -1)
RESIDUES = SQUARE % 7  # Their products are exact.


def histogram(weights, put):
    return written(put(np.zeros(180), None), put(SHUFFLE % 180), weights, np.add)


# The array, the axis that is split, and a call that gets it and a way to shard another.
CALLS = {
    "sort with equal keys": (np.maximum(VECTOR - 0.85 * N, 0), 0, lambda x, put: np.sort(x)),
    "sort of NaNs": (np.where(VECTOR > 9, np.nan, VECTOR), 0, lambda x, put: np.sort(x)),
    "sort of sorted keys": (np.arange(N) * 1.0, 0, lambda x, put: np.sort(x)),
    "sort of two rows": (VECTOR.reshape(2, -1), 1, lambda x, put: np.sort(x)),
    "sharded index": (VECTOR, 0, lambda x, put: x[put(SHUFFLE - 5)]),
    "host index": (VECTOR, 0, lambda x, put: x[SHUFFLE]),
    "all want one block": (VECTOR, 0, lambda x, put: x[put(np.arange(N, dtype="int16") % 2048)]),
    "mask of one row": (VECTOR[None], 1, lambda x, put: x[x > 5]),
    "mask of two rows": (VECTOR.reshape(2, -1), 1, lambda x, put: x[x > 5]),
    "into two rows": (VECTOR, 0, lambda x, put: x.reshape(2, -1)),
    "out of few rows": (VECTOR.reshape(2, 2, -1), 2, lambda x, put: x.reshape(-1, 4)),
    "rows by rows": (RESIDUES, 0, lambda x, put: x @ x),
    "rows by columns": (RESIDUES, 0, lambda x, put: x @ x.T),
    "columns by rows": (RESIDUES, 0, lambda x, put: x.T @ x),
    "three operands": (RESIDUES, 0, lambda x, put: np.einsum("ij,jk,kl", x, x, x, optimize=True)),
    "outer of one block": (VECTOR, 0, lambda x, put: np.outer(x[:150], x[:150])),
    "einsum": (RESIDUES, 1, lambda x, put: np.einsum("ij,kj->ki", x, x)),
    "two indices": (SQUARE, 0, lambda x, put: x[put(SHUFFLE % 180), put(SHUFFLE // 200)]),
    "a grid": (SQUARE, 1, lambda x, put: x[np.ix_(ROWS, ROWS[::-1])]),
    "a mask and an index": (SQUARE, 0, lambda x, put: x[x[:, 0] > 9, put(ROWS[:, None])]),
    "wrapping": (VECTOR, 0, lambda x, put: x.take(put(SHUFFLE * np.int32(3)), mode="wrap")),
    "along the axis": (VECTOR[None], 1, lambda x, put: np.take_along_axis(x, SHUFFLE[None], 1)),
    "compress": (SQUARE, 0, lambda x, put: x.compress(put(ROWS[:170] > 9), 0)),
    "choose": (VECTOR, 0, lambda x, put: put(SHUFFLE % 3).choose([x, 0, VECTOR[::-1]])),
    "argwhere": (SQUARE, 1, lambda x, put: np.argwhere(x > N / 2)),
    "set": (VECTOR, 0, lambda x, put: written(x, put(SHUFFLE), x)),
    "set in one block": (VECTOR, 0, lambda x, put: written(x, put(SHUFFLE % 999), x)),
    "set by two rows": (VECTOR, 0, lambda x, put: written(x, TWO_ROWS, x[::2])),
    "set by a mask": (SQUARE, 1, lambda x, put: written(x, x > 99, -x[x > 99])),
    "add to copies": (VECTOR, 0, histogram),
}


def check_call(name, dev, spec, index_spec=0):
    """Returns the most memory that any rank took, as a share of the array's."""
    whole, _, call = CALLS[name]
    x = pdev.shard(whole, dev, spec)
    with pdev.profile(dev) as report:
        result = call(x, lambda array, spec=index_spec: pdev.shard(array, dev, spec))
    assert_blocks(tiled_of(result), call(whole, lambda array, spec=0: array))
    return max(report.peak_bytes) / whole.nbytes


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_rank_gets_the_whole_array(sixteen, name):
    assert check_call(name, sixteen, CALLS[name][1]) < 0.75


@pytest.mark.slow
@pytest.mark.every_backend
def test_the_same_calls_on_each_backend(dev):
    for name, (_, axis, _) in CALLS.items():
        check_call(name, dev, axis)


@pytest.mark.parametrize("name", CALLS)
def test_the_same_calls_on_a_mesh(devices, name):
    whole, axis, _ = CALLS[name]
    dev = devices("threads", 4, mesh=MESH)
    check_call(name, dev, P(*["model", "data"][-whole.ndim :]), P("model"))
    check_call(name, dev, P(*[None] * axis, "data"), P(("data", "model")))
    check_call(name, dev, P(*[None] * axis, ("model", "data")), P("data"))
