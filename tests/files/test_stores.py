import h5py
import numpy
import pytest
import scipy.sparse
import zarr
from helpers import assert_same

import parallel_device as pdev
import parallel_device.numpy as np
from parallel_device import P, errors
from parallel_device._base.boxes import slices_of
from parallel_device._sharding.files import pieces, sliced
from parallel_device._sharding.tiling import Tiling

WHOLE = numpy.arange(600.0).reshape(30, 20)


class Slices:
    """The least that a source or a target has."""

    def __init__(self, array, **grids):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        vars(self).update(grids)

    def __getitem__(self, index):
        assert all(type(item) is slice for item in index)
        return self.array[index]

    def __setitem__(self, index, values):
        self.array[index] = values


@pytest.mark.parametrize("is_in_folder", [True, False])
@pytest.mark.every_backend
def test_zarr(splitting, backend, tmp_path, through_driver, is_in_folder):
    store = tmp_path / "a b.zarr" if is_in_folder else {}
    z = zarr.create_array(store, shape=(30, 20), dtype="f4", chunks=(4, 10), shards=(8, 20))
    pdev.store(np.asarray(WHOLE) + 1, z)
    assert_same(z[:], WHOLE.astype("f4") + 1)
    assert_same(np.asarray(z, float).numpy(), WHOLE + 1)
    assert_same(pdev.shard(z, splitting, 1).numpy(), z[:])
    assert bool(through_driver) == (backend == "ray" and not is_in_folder)


@pytest.mark.every_backend
def test_h5py(splitting, backend, tmp_path, through_driver):
    with h5py.File(tmp_path / "a b.h5", "w") as file:
        dataset = file.create_dataset("group/x", (30, 20), ">f8", chunks=(7, 7))
        pdev.store(pdev.shard(WHOLE, splitting, 1), dataset)
        assert_same(np.array(dataset).numpy(), WHOLE.astype(">f8"))
    through_driver.clear()
    with h5py.File(tmp_path / "a b.h5") as file:
        assert_same(pdev.shard(file["group/x"], splitting).numpy(), WHOLE.astype(">f8"))
        assert bool(through_driver) == (backend != "ray")
        with pytest.raises(errors.InvalidArgumentError, match="read-only"):
            pdev.store(WHOLE, file["group/x"])
        (tmp_path / "a b.h5").unlink()
        assert np.asarray(file["group/x"]).sum() == WHOLE.sum()


@pytest.mark.parametrize(("order", "spec"), [("C", P("data", "model")), ("F", 0), ("C", None)])
@pytest.mark.every_backend
def test_the_ranks_open_a_memory_map_by_name(quad, tmp_path, through_driver, order, spec):
    mapped = numpy.memmap(tmp_path / "a b", "f4", "w+", 12, (30, 20), order)
    pdev.store(pdev.shard(WHOLE, quad, spec), mapped)
    assert numpy.array_equal(mapped, WHOLE)
    part = mapped[3:] if order == "C" else mapped[:, 3:]
    x = pdev.shard(part, quad, spec)
    assert_same(x.numpy(), numpy.array(part))
    assert x.spec == pdev.shard(WHOLE, quad, spec).spec and not through_driver


@pytest.mark.every_backend
def test_maps_that_differ_from_their_files(splitting, tmp_path):
    numpy.save(path := tmp_path / "x.npy", WHOLE)
    private, stale = numpy.load(path, "c"), numpy.load(path, "r+")
    private[0] = -1
    assert_same(np.asarray(private).numpy(), numpy.array(private))
    pdev.store(np.asarray(-WHOLE[::2]), stale[::2])
    assert_same(np.asarray(stale[::-2]).numpy(), WHOLE[::-2])
    np.save(path, WHOLE + 1)
    assert_same(np.asarray(stale).numpy()[::2], -WHOLE[::2])


def test_anything_with_slices(splitting, through_driver):
    target = Slices(numpy.zeros((30, 20)))
    pdev.store(np.asarray(Slices(WHOLE)), target)
    assert_same(target.array, WHOLE)
    assert len(through_driver) == 10
    pdev.store(-WHOLE, target)
    assert_same(target.array, -WHOLE)
    assert not sliced.is_sliceable(scipy.sparse.csr_array(WHOLE))


@pytest.mark.parametrize("backend", ["ray"], indirect=True)
def test_a_filter_that_only_the_driver_has(splitting, tmp_path, through_driver):
    import hdf5plugin  # Not at the top, where a worker that loads this file would import it too.

    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", data=WHOLE, **hdf5plugin.LZ4())
    with h5py.File(tmp_path / "x.h5") as file:
        assert_same(pdev.shard(file["x"], splitting).numpy(), WHOLE)
    assert through_driver


def test_uneven_chunks_have_one_writer(splitting, through_driver):
    class Uneven(zarr.Array):
        @property
        def chunks(self):
            raise NotImplementedError

    target = Uneven(zarr.create_array({}, shape=(30, 20), dtype="f8", chunks=(20, 20)).async_array)
    pdev.store(np.asarray(WHOLE), target)
    assert through_driver
    assert_same(np.asarray(target).numpy(), WHOLE)


def test_values_are_narrowed_as_astype_does_wherever_they_are(splitting, tmp_path):
    values = numpy.arange(-300, 300)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for name, x in {"host": values, "split": np.asarray(values)}.items():
            pdev.store(x, target := file.create_dataset(name, values.shape, "i1"))
            assert_same(target[:], values.astype("i1"))


def test_a_mask_is_kept_or_refused(splitting):
    x, plain, masked = (
        numpy.ma.masked_less(WHOLE, 3),
        numpy.zeros((30, 20)),
        numpy.ma.ones((30, 20)),
    )
    pdev.store(x, masked)
    assert masked.tolist() == x.tolist()
    for source, target in (x, plain), (list(x), plain), (x, Slices(plain)):
        with pytest.raises(errors.InvalidArgumentError, match="lose its mask"):
            pdev.store(source, target)
    with pytest.raises(errors.InvalidArgumentError, match="lose its mask"):
        pdev.shard(Slices(x), splitting)
    assert not plain.any()
    pdev.store(numpy.ma.masked_less(WHOLE, 0), plain)
    assert_same(plain, WHOLE)


def test_storing_some_fields_leaves_the_others(splitting, tmp_path):
    table = numpy.memmap(tmp_path / "table", "i4,i4,i4", "w+", shape=6)
    table["f1"] = 7
    pdev.store(np.ones(6, (part := table[["f0", "f2"]]).dtype), part)
    assert table.tolist() == [(1, 7, 1)] * 6


@pytest.mark.parametrize("spec", [0, 1, None, P("data", "model"), P(None, "data")])
@pytest.mark.parametrize("shards", [(1, 1), (7, 3), (30, 4), (15, 10), (64, 64)])
def test_each_chunk_has_one_writer(devices, spec, shards):
    layout = devices("threads", 4, mesh={"data": 2, "model": 2})._engine.layout
    target = sliced.as_target(Slices(WHOLE, chunks=(1, 1), shards=shards))
    writes, chunks = numpy.zeros(WHOLE.shape), []
    rows, columns = numpy.indices(WHOLE.shape)
    chunk = rows // shards[0] * 100 + columns // shards[1]
    for each in pieces.rounds_of_writing(target, Tiling.of(layout, WHOLE.shape, spec).boxes()):
        for piece in filter(None, each):
            writes[slices_of(piece)] += 1
            chunks += set(chunk[slices_of(piece)].flat)
    assert (writes == 1).all() and len(chunks) == len(set(chunks))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (numpy.zeros((20, 30)), r"shape \(30, 20\) in a target of shape \(20, 30\)"),
        (numpy.zeros((30, 20), int), "astype"),
        (numpy.broadcast_to(0.0, (30, 20)), "read-only"),
        ("x.npy", "numpy.save"),
    ],
)
def test_a_wrong_target_is_left_alone(devices, target, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        pdev.store(pdev.shard(WHOLE, devices("threads", 2)), target)
    assert isinstance(target, str) or not target.any()
