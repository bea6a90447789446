"""`ShardedArray` and `shard_map`, as a user meets them."""

import copy
import operator
import warnings

import numpy as np
import pytest
from expressions import EXPRESSIONS, MESH, random_array, random_spec
from helpers import assert_same, lists

import parallel_device as pdev
import parallel_device.numpy as pnp
from parallel_device import P, collectives, errors, variables


def check_random_expressions(dev, mesh, seeds):
    compared = 0
    for seed in seeds:
        rng = np.random.default_rng(seed)
        shape = rng.choice([0, 1, 2, 3, 4, 5, 6], rng.integers(1, 4), p=[0.04] + [0.16] * 6)
        hosts = [random_array(rng, shape) for _ in range(2)]
        arrays = [pdev.shard(x, dev, random_spec(rng, x.ndim, mesh)) for x in hosts]
        if rng.random() < 0.3:  # Uneven blocks.
            hosts, arrays = ([x[1:] for x in xs] for xs in (hosts, arrays))
        expression = EXPRESSIONS[seed % len(EXPRESSIONS)]
        try:
            expected = np.asarray(expression(np.random.default_rng(seed), *hosts))
        except (ValueError, TypeError, IndexError):
            continue
        try:
            actual = expression(np.random.default_rng(seed), *arrays)
        except errors.UnimplementedError as error:
            assert "every axis that could be split" in str(error) or "ord=" in str(error), seed
            continue
        assert isinstance(actual, pdev.ShardedArray), seed
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), seed
        np.testing.assert_allclose(actual.numpy(), expected, 1e-4, 1e-5, err_msg=f"seed {seed}")
        compared += 1
    assert compared > 0.7 * len(seeds)


@pytest.fixture
def quietly():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield


@pytest.mark.usefixtures("quietly")
@pytest.mark.slow
@pytest.mark.every_backend
def test_random_expressions_on_a_mesh(quad, setting):
    count = {"threads": 400, "ray": 40, "two nodes": 15, "simulator": 100}[setting]
    check_random_expressions(quad, MESH, range(count))


@pytest.mark.usefixtures("quietly")
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.slow
def test_random_expressions_without_a_mesh(devices, ranks):
    check_random_expressions(devices("threads", ranks), None, range(5000, 5000 + 70 * ranks))


def test_cases_that_other_libraries_got_wrong(dev, quad):
    assert float(pdev.shard(np.arange(12).reshape(3, 4), dev).mean()) == 5.5
    assert int(pdev.shard([10, 5, 3, 8], dev).argmax()) == 0
    x = pdev.shard([1, 2, 3], quad)
    assert (int(x.min()), int(x.max()), round(float(x.std()), 4)) == (1, 3, 0.8165)
    assert float(pdev.shard(np.float32([1e7, 1e7 + 1, 1e7 + 2, 1e7 + 1]), quad).var()) < 1


@pytest.fixture
def mesh(devices, backend):
    return devices(backend, 4, mesh=MESH)


def test_layouts(dev, mesh):
    whole = np.arange(15).reshape(5, 3)
    x = pdev.shard(whole, mesh, P("data", "model"))
    assert x.local.shapes == [(3, 2), (3, 1), (2, 2), (2, 1)]
    assert (x.spec, x.reshard(P(None, "data")).spec) == (P("data", "model"), P(None, "data"))
    assert repr(x).splitlines()[:2] == [
        "ShardedArray(shape=(5, 3), dtype=int64, spec=P('data', 'model'),",
        "  rank 0: [0:3, 0:2]",
    ]
    assert_same(pdev.ShardedArray.from_local(x.local, x.spec).numpy(), whole)
    assert (pdev.shard(whole, dev, -1).spec, pdev.shard(whole, dev, None).spec) == (1, None)
    with pytest.raises(errors.InvalidArgumentError, match="only a piece"):
        float(pdev.shard(np.ones(4), dev).local.sum())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.apply_along_axis(np.flatnonzero, 1, x[:3] == 1),
        lambda x: np.apply_along_axis(lambda row: row[row > row.mean()].max(), 1, x[:3]),
        lambda x: np.apply_along_axis(lambda row, n: np.eye(n) * row[0], 0, x[:, :2], n=2),
        lambda x: x[:2, :2][np.array([0, 1]), np.array([1, 1])],
        lambda x: np.median(a=x, axis=0),
        lambda x: np.histogram(x > 0, 2)[0],
        lambda x: x[: x.sum() - 6],
        lambda x: x.astype("m8[s]").cumsum(0).mean(0),
        lambda x: operator.isub(x.astype("float32"), np.ones(8)),
        lambda x: operator.iadd(x.sum(), 0.5),
    ],
)
@pytest.mark.parametrize("spec", [0, None])
@pytest.mark.usefixtures("quietly")
def test_less_usual_calls(mesh, call, spec):
    whole = np.eye(8, dtype=int)
    assert_same(call(pdev.shard(whole, mesh, spec)).numpy(), call(whole))


def test_in_place_operators_refuse_what_numpy_refuses(dev):
    x = pdev.shard(np.arange(4), dev)
    with pytest.raises(TypeError, match="from float64 to int64"):
        x += 0.5
    with pytest.raises(ValueError, match=r"shape \(2, 4\)"):
        x *= np.ones((2, 4), int)


def test_a_full_reduction_prints_and_rounds_as_a_number(dev):
    mean = pdev.shard([1, 1, 2], dev).mean()
    assert (f"{mean}", round(mean, 2), round(mean)) == (str(4 / 3), 1.33, 1)


def test_a_contraction_moves_the_least(mesh):
    tall, small = np.ones((400, 8)), np.ones((8, 6))
    rows = pdev.shard(tall, mesh, P("data"))
    assert (rows @ pdev.shard(small, mesh, P("data"))).spec == P("data")
    assert (rows @ pdev.shard(small, mesh, P(None, "model"))).spec == P("data", "model")
    assert (rows.T @ rows).spec == P()


def test_a_small_array_indexed_by_a_sharded_one(dev):
    table, labels = np.arange(6.0).reshape(3, 2), np.array([2, 0, 0, 1, 2])
    sharded = pdev.shard(labels, dev)
    assert_same(np.asarray(table[sharded]), table[labels])
    picked = pdev.shard(table, dev, None)[sharded]
    assert picked.spec == 0
    assert_same(picked.numpy(), table[labels])


@pytest.mark.parametrize(
    ("op", "name"),
    [
        (np.linalg.eig, "linalg.eig"),
        (np.poly, "poly"),
        (lambda x: np.histogram(x, "auto"), "histogram with bins='auto'"),
        (lambda x: x.__setitem__(0, 1), "Item assignment"),
    ],
)
def test_an_op_without_a_rule_is_named(dev, op, name):
    with pytest.raises(errors.UnimplementedError, match=name):
        op(pdev.shard(np.ones((4, 4)), dev))


def test_misuse_is_named(dev, other, mesh):
    x = pdev.shard(np.ones((4, 2)), dev)
    for misuse, cause in [
        (lambda: pdev.shard(np.ones(4), dev, 1), "out of range"),
        (lambda: pdev.shard(np.ones(4), dev, P("data")), "no mesh"),
        (lambda: pdev.shard(np.ones((4, 4)), mesh, P("data", "data")), "twice"),
        (lambda: x + np.ones(3), "broadcast"),
        (lambda: x @ x, "do not match"),
        (lambda: np.vstack([x, np.ma.masked_equal([0, 1], 0)]), "lose its mask"),
        (lambda: x + pdev.shard(np.ones(2), other), "another device"),
        (lambda: x + dev.device_ids, r"\.local"),
        (lambda: dev.device_ids + x, r"\.local"),
        (lambda: dev.run(np.sum, x), "shard_map"),
        (lambda: dev.run(lambda: x + 1), "shard_map"),
        (lambda: pdev.ShardedArray.from_local(dev.split(np.ones((3, 2))), 1), "do not fit"),
        (lambda: pdev.ShardedArray.from_local(dev.device_ids, None), "declared replicated"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            misuse()


@pytest.mark.every_backend
def test_shard_map(mesh):
    def step(x, weights):
        y = collectives.all_reduce(x @ weights["w"], group="model")
        return y, {"total": collectives.all_reduce(y.sum(), group="data")}

    x, w = np.arange(15.0).reshape(5, 3), np.arange(6.0).reshape(3, 2)
    mapped = pdev.shard_map(step, (P("data", "model"), {"w": P("model")}), (P("data"), None))
    y, rest = mapped(pdev.shard(x, mesh), {"w": w})
    assert_same(y.numpy(), x @ w)
    assert float(rest["total"]) == (x @ w).sum()
    with pytest.raises(errors.InvalidArgumentError, match="declared replicated, but differs"):
        pdev.shard_map(np.sum, 0, None)(pdev.shard(x, mesh))
    assert pdev.shard_map(lambda b, k=1: b * k, 0, 0)(pdev.shard(x, mesh), k=2).max() == 28
    with pytest.raises(errors.InvalidArgumentError, match="in_specs"):
        mapped(pdev.shard(x, mesh))


def test_shard_map_takes_arrays_by_keyword(dev):
    def scale(x, by):
        return x * by.sum()

    x = pdev.shard(np.arange(4.0), dev)
    assert pdev.shard_map(scale, 0, 0)(x, by=x).tolist() == [0, 6, 12, 18]
    assert pdev.shard_map(scale, 0, 0)(by=x, x=x).tolist() == [0, 6, 12, 18]
    assert pdev.shard_map(scale, (0, 0), 0)(x, by=x).tolist() == [0, 1, 10, 15]


def test_the_parts_of_a_float16_product_do_not_overflow(dev):
    x = np.array([200, 200, 200, -200, -200, -199], np.float16)
    assert_same((pdev.shard(x, dev) @ abs(x)).numpy(), np.asarray(x @ abs(x)))


def test_sharded_variables(mesh):
    whole = np.arange(15.0).reshape(5, 3)
    v = pdev.Variable(pdev.shard(whole, mesh, P("data")))
    v += pdev.shard(whole, mesh, P(None, "model"))
    v -= whole - 1
    pdev.shard_map(lambda v: v.assign_sub(1), P("data"), None)(v)
    assert (v.shape, v.read().spec, float((v * 2).sum())) == ((5, 3), P("data"), 2 * whole.sum())
    assert lists(mesh, mesh.run(lambda: len(v))) == [3, 3, 2, 2]
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(3, 3\)"):
        v.assign(np.ones((3, 3)))
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(5, 3\)"):
        v.assign(0)


@pytest.mark.every_backend
def test_a_sharded_checkpoint_restores_in_any_layout(mesh, devices, tmp_path):
    whole, three = np.arange(15.0).reshape(5, 3), devices("threads", 3)
    variables.save(tmp_path / "sharded", pdev.Variable(pdev.shard(whole, mesh, P("model"))))
    variables.save(tmp_path / "mirrored", pdev.Variable(whole, device=three))
    assert len(list((tmp_path / "sharded").glob("*.npy"))) == 2
    for name in ["sharded", "mirrored"]:
        for device, spec in [(three, 0), (three, 1), (three, None), (mesh, 1)]:
            v = pdev.Variable(pdev.shard(np.zeros((5, 3)), device, spec))
            variables.restore(tmp_path / name, v)
            assert_same(v.numpy(), whole)
    plain = pdev.Variable(device=three)
    variables.restore(tmp_path / "sharded", plain)
    assert_same(plain.numpy(), whole)
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(5, 3\)"):
        variables.restore(tmp_path / "sharded", pdev.Variable(pdev.shard(np.zeros((4, 3)), three)))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("position", [np.argmin, np.argmax])
def test_positions_of_extreme_strings(devices, position, axis):
    words = np.array([["fig", "pear"], ["pear", "apple"], ["apple", "fig"]])
    x = pdev.shard(words, devices("threads", 4, mesh=MESH), P("data", "model"))
    assert_same(position(x, axis).numpy(), position(words, axis))


def test_an_in_place_operator_warns_if_another_reference_would_miss_it(dev):
    x, layers = pdev.shard(np.ones((4, 2)), dev), [pdev.shard(np.ones(2), dev)]
    with warnings.catch_warnings(action="error"):
        x += x[:1].sum()
        layers[0] *= 2
        first, spare = x[0, 0], copy.deepcopy(x)
        x += x
        x -= x[0]
        x += first + 0 * spare
    for target in [layers, x]:
        with pytest.warns(UserWarning, match="other references") as caught:
            for each in target:
                each -= 1
        assert caught[0].filename == __file__
    assert (float(x.sum()), float(layers[0].sum())) == (24, 4)


def test_apply_along_axis_takes_its_dtype_from_the_first_row_of_the_whole(mesh):
    whole = np.array([[0.5, 1], [0.5, 1], [-1, 0], [0.25, 0.5], *[[1, 1]] * 4])
    for rows in [whole, whole[2:]]:
        x = pdev.shard(rows, mesh, P(("model", "data")))
        ours, numpys = (np.apply_along_axis(lambda v: max(v.sum(), 0), 1, a) for a in (x, rows))
        assert_same(ours.numpy(), numpys)


def test_apply_along_axis_keeps_a_subclass_or_refuses(splitting):
    def tag(row):
        return row.view(np.recarray)

    whole = np.arange(12.0).reshape(4, 3)
    result = np.apply_along_axis(tag, 1, pnp.array(whole))
    assert type(result) is np.recarray and result.tolist() == whole.tolist()
    with pytest.raises(errors.UnimplementedError, match="subclass"):
        np.apply_along_axis(tag, 1, pdev.shard(whole, splitting))


@pytest.mark.parametrize(
    "call",
    [
        np.sum,
        lambda x: np.sum(x, initial=-0.0),
        lambda x: np.sum(x, 0, initial=None),
        lambda x: np.nansum(x, 0, initial=-0.0, where=[True, False]),
        lambda x: np.add.reduce(x, 1, initial=0.0),
        lambda x: np.cumsum(x, 0),
        np.nancumsum,
        np.add.accumulate,
    ],
)
def test_sums_of_negative_zeros_have_numpys_sign(devices, call):
    dev = devices("threads", 3)
    for rows, dtype in [(7, "float16"), (2, "float64"), (7, "complex64")]:  # One block is empty.
        whole = -np.zeros((rows, 2), dtype)
        with pdev.default_device(dev, min_shard_bytes=0):
            for x in [pdev.shard(whole, dev), pnp.array(whole)]:
                assert np.asarray(call(x)).tobytes() == call(whole).tobytes()


def test_a_running_product_carries_a_complex_infinity(dev):
    whole = np.array([complex(np.inf, 1), 1 + 1j])
    assert_same(np.cumprod(pdev.shard(whole, dev)).numpy(), np.cumprod(whole))


def test_the_norm_of_small_float16_values(dev):
    whole = np.full(10_000, 1e-4, np.float16)
    assert float(np.linalg.norm(pdev.shard(whole, dev))) == pytest.approx(0.01, rel=0.01)


def test_an_arrays_usual_questions(dev):
    whole = np.ones((3, 2), "float32")
    for x in [pdev.shard(whole, dev), pdev.shard(whole, dev, None)]:
        for array in [x, pdev.Variable(x)]:
            answers = np.size(array), np.size(a=array, axis=1), array.itemsize, array.nbytes
            assert answers == (6, 2, 4, 24) and set(map(type, answers)) == {int}
            assert (np.iscomplexobj(x=array), array.tobytes()) == (False, whole.tobytes())


def test_copies_of_a_sharded_variable_that_have_come_apart_are_refused(mesh):
    w = pdev.Variable(pdev.shard(np.zeros(4), mesh, P("data")), name="w")
    mesh.run(lambda: w.assign_add(pdev.rank("data")))
    assert w.tolist() == [0, 0, 1, 1]
    mesh.run(lambda: w.assign_add(1) if pdev.rank() == 3 else None)
    for read in [w.numpy, w.sum]:
        with pytest.raises(
            errors.InvalidArgumentError, match="'w' as one array: rank 2 and rank 3"
        ):
            read()
    w.assign(np.ones(4))
    assert float(w.sum()) == 4
