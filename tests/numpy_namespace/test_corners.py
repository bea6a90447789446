"""Unusual arguments, dtypes and layouts give on split arrays what they give on NumPy's."""

import numpy
import pytest
from helpers import assert_same

import parallel_device as pdev
import parallel_device.numpy as ours

PRELUDE = """
x = np.arange(24.0).reshape(2, 3, 4) % 7
m, v, f = x[0], x[0, 0], x.T
turned = x.transpose(1, 2, 0)
single = (x / 7 + 1).astype("f4")
swapped = x.ravel().astype(">i4")
gaps = np.zeros(6, {"names": ["a"], "formats": ["i2"], "offsets": [2], "itemsize": 8})
gaps["a"] = range(6)
dates = np.array(["2020", "NaT", "2021-03", "2021-03-04T05"])
"""


def order_of(x):
    return [axis for axis in numpy.argsort(x.strides, kind="stable") if x.shape[axis] > 1]


def check(dev, *expressions, has_order=False):
    theirs = {"np": numpy, "host": numpy, "sharded": numpy.array}
    split = {"np": ours, "host": numpy, "sharded": lambda x: pdev.shard(x, dev)}
    for scope in theirs, split:
        exec(PRELUDE, scope)
    for text in expressions:
        got, wanted = numpy.array(eval(text, split)), numpy.array(eval(text, theirs))
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), text
        assert not has_order or order_of(got) == order_of(wanted), text
        if wanted.dtype.kind in "fc":
            assert numpy.allclose(got, wanted, 1e-12, 1e-12, equal_nan=True), text
        else:
            assert got.tolist() == wanted.tolist(), text


def test_results_lie_in_memory_as_numpys_do(splitting):
    check(
        splitting,
        *["f + f[0]", "f[:, :1] + f[:1]", "turned * turned.copy()", "np.divmod(f, 2)[1]"],
        *["np.broadcast_to(m, x.shape).astype(int)", "f.astype('U4')", "np.add(x, 1, order='F')"],
        *["x[:, [0, 2]]", "f[[1, 2]]", "v[f.astype(int) % 4]", "np.argwhere(x)"],
        *["np.cumsum(f, 0)", "np.sort(turned)", "np.nanmax(f, 1)", "np.fft.rfft(f, axis=0)"],
        *["np.concatenate([f, f])", "np.array([f, f])", "np.pad(f, 5)", "np.delete(f, 3, 0)"],
        *["np.einsum('ij,ij->ji', m, m)", "f.reshape(2, 2, 3, 2).copy('K')"],
        *["np.sort(swapped)", "np.unique(swapped)", "swapped[swapped]"],
        has_order=True,
    )


def test_out_decides_what_it_does_in_numpy(splitting):
    check(
        splitting,
        "np.cumsum(single, 1, out=np.empty(x.shape))",
        "np.add.reduce(single, 0, None, np.empty((3, 4)))",
        "np.round(single, 1, out=np.empty(x.shape))",
        "np.clip(m, 1, 3, out=np.empty(x.shape))",
        "np.matmul(m, m.T, out=np.empty((2, 3, 3)))",
        "np.multiply.outer(v, v, out=np.full((4, 4), 9.0), where=v > 1)",
        "np.concatenate([v, np.full(2, 2**60 + 1)], out=np.empty(6, int), casting='unsafe')",
    )


def test_a_sum_into_a_wider_out_gathers_nothing(splitting):
    x, out = ours.full((2100, 2100), 3e38, "f4"), ours.empty(2100)
    with numpy.testing.assert_no_warnings():
        assert ours.sum(x, 0, out=out)[0] == pytest.approx(2100 * 3e38, 1e-6)


def test_fills_and_dtypes_of_any_form(splitting):
    pairs = "[('a', 'f8'), ('b', 'i4')]"
    check(
        splitting,
        *["np.full(4, [[1, 2, 3, 4]])", "np.full(3, 1, '(2,)f8')", "np.zeros_like(v, '(2,)f8')"],
        *["np.full_like(v, v[None, None])", "np.full_like(v, 1, None, 'C', True, (2, 3))"],
        *["host.full_like(sharded(v), [[1, 2, 3, 4]])", f"host.full_like(sharded(v), 1, {pairs})"],
        "np.add(v, 1, signature=(None, None, 'f4'))",
        *["dates.astype('M8')", "sharded(dates).astype('M8')", "dates[1:2].astype('M8[s]')"],
        *["np.delete(gaps, 1)", "np.insert(gaps, 1, gaps[4])", "gaps.view('u1')"],
        "list(gaps.tobytes())",
    )
    with pytest.raises(ValueError, match="broadcast"):
        numpy.full_like(pdev.shard([1.0], splitting), [1, 2])


def test_any_generator_permutes_any_array(splitting):
    check(
        splitting,
        "host.random.default_rng(0).permutation(x.ravel())",
        "host.random.RandomState(0).permutation(sharded(x.ravel()))",
        "np.random.default_rng(sharded([1, 2])).permutation(sharded([4, 5]).sum())",
    )


def test_numpys_own_shuffle_refuses_rows_and_loses_none(splitting):
    x = ours.arange(12).reshape(6, 2)
    with pytest.warns(UserWarning, match="shuffling"), pytest.raises(TypeError, match="repeat"):
        numpy.random.default_rng(0).shuffle(x)
    assert x.ravel().tolist() == list(range(12))


def test_swapped_bytes_stay_swapped_when_they_change_rank(splitting):
    check(
        splitting, "swapped.reshape(3, 8).view('u1')", "swapped[1:7].view([('a', '>i4', 6)])['a']"
    )


def test_a_container_may_give_a_split_array_as_its_contents(splitting):
    class Box:
        def __array__(self, dtype=None, copy=None):
            return values

    values = ours.arange(4)
    assert ours.asarray(Box()) is values and ours.add(Box(), 1).tolist() == [1, 2, 3, 4]


def test_a_masked_array_as_out_has_its_mask_updated(splitting):
    got, wanted = (numpy.ma.masked_array(numpy.zeros(3), [1, 0, 0]) for _ in range(2))
    ours.log(ours.arange(3.0) + 1, out=got), numpy.log(numpy.arange(3.0) + 1, out=wanted)
    assert got.tolist() == wanted.tolist()


def test_rare_forms_of_common_calls(splitting):
    check(
        splitting,
        *["np.arange(1, 9, dtype='>i4')", "np.count_nonzero(np.ones(4, 'i4,i4'))"],
        *["x.flat[v.astype(int).flat]", "x.flat[(3,)]", "np.array([v, v], '(2,)i4')"],
        *["np.add.reduce(x, 0, None, None, True)", "np.isin([None, 1], v)", "v.view(type(v))"],
        "np.add(v, 0.5, sig='ii->i', out=np.empty(4), casting='unsafe')",
        "host.polynomial.polynomial.polyvalfromroots(v, [1, 2, 3, 5])",
        "np.array(v, copy=host._CopyMode.IF_NEEDED)",
        "np.asarray(v, host.dtype(float, metadata={'unit': 'm'})).dtype.metadata['unit']",
    )
    x = ours.arange(4.0)
    with pytest.raises(IndexError):
        x.flat[numpy.ones(3, bool)] = 0
    with pytest.raises(ValueError, match="In-place"):
        x @= x


def test_a_broadcast_scalar_is_a_read_only_view(splitting):
    number = ours.array(1.0)
    everywhere = ours.broadcast_to(number, (10**6, 10**6))
    number[...] = 2
    assert_same(numpy.array(everywhere[5, :2]), numpy.array([2.0, 2.0]))
    assert not everywhere.flags.writeable


def test_a_small_view_is_not_overwritten_where_that_is_only_allowed(dev):
    with pdev.default_device(dev, min_shard_bytes=1000):
        x = ours.arange(3000.0)[::-1].copy()
        assert ours.median(x[:5], None, None, True) == 2997
        assert ours.median(x[:5], overwrite_input=True) == 2997
        assert ours.nanpercentile(x[:5], 25, None, None, True) == 2996
        assert x[:2].tolist() == [2999, 2998]
