"""Arrays of other libraries, which we know by their slicing, and never import."""

from __future__ import annotations

import contextlib
import copy
import functools
import mmap
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parallel_device._base.arrays import Array, Proxy, Simulated, has_gaps
from parallel_device._base.boxes import Box, slices_of
from parallel_device._sharding.files.flat import file_behind
from parallel_device._sharding.files.store import Stamp, Store, stamp_of
from parallel_device.errors import InvalidArgumentError

# Their objects have a shape and a dtype, but slicing them gives labels, sparse parts or traces.
_NOT_STORES = {"pandas", "xarray", "scipy", "sparse", "autograd"}


def is_sliceable(x: Any) -> bool:
    """Whether it is another library's array, and a device can hold its elements."""
    if isinstance(x, np.ndarray | np.generic | Proxy | Simulated) and not isinstance(x, np.memmap):
        return False
    if not hasattr(type(x), "__getitem__") or not hasattr(x, "shape"):
        return False
    return not _packages_of(x) & _NOT_STORES and has_plain_elements(x) and len(x.shape) > 0


def has_plain_elements(x: Any) -> bool:
    shape, dtype = getattr(x, "shape", None), getattr(x, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and not (dtype.hasobject or dtype.shape)
    return is_plain and _is_shape(shape)


def as_source(x: Any) -> Store:
    store = _store_for(x)
    if type(store) is _Sliced and store.nbytes:  # It may decode its values, as netCDF does.
        store.dtype = np.asarray(x[(slice(0, 1),) * len(store.shape)]).dtype
    return store


def as_target(x: Any) -> Store:
    is_ours, is_foreign = isinstance(x, Proxy), _packages_of(x) & _NOT_STORES
    if is_ours or is_foreign or not (has_plain_elements(x) and hasattr(x, "__setitem__")):
        raise InvalidArgumentError(
            f"store needs a target with a shape, a dtype and assignment to slices, such as a zarr "
            f"array, an h5py dataset or a memory map, but got {type(x).__name__}. To write a .npy "
            f"file, use parallel_device.numpy.save."
        )
    if _is_read_only(x):
        raise InvalidArgumentError(f"The target of store, a {type(x).__name__}, is read-only.")
    if isinstance(x, np.memmap) and has_gaps(x.dtype):  # The gaps may be a wider table's fields.
        return _Mapped(x)
    return _store_for(x)


def has_masked_elements(x: Any) -> bool:
    is_masked = type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray)
    return is_masked and b"\1" in np.ma.getmask(x).tobytes()  # A record has a flag for each field.


def keeps_masks(target: Any) -> bool:
    is_netcdf = "netCDF4" in _packages_of(target)
    return bool(target.mask) if is_netcdf else isinstance(target, np.ma.MaskedArray)


class _Sliced(Store):
    """Any array that can be sliced. It may be unsafe in threads, so only the driver touches it."""

    # Only the copy that is sent to other processes has these.
    _reopen: bytes | None = None
    _path: Any
    _stamp: Stamp

    def __init__(self, array: Any) -> None:
        label = f"{type(array).__module__.partition('.')[0]} {type(array).__name__}"
        super().__init__(label, tuple(map(int, array.shape)), array.dtype)
        self._array = array
        try:
            self.read_unit = self._unit("chunks") or self.read_unit
            self.write_unit = self._unit("shards") or self.read_unit
        except NotImplementedError:  # That is how zarr says that they are uneven.
            self.has_even_chunks = False
            longest = (max([1, *lengths]) for lengths in getattr(array, "write_chunk_sizes", ()))
            self.read_unit = self.write_unit = tuple(longest) or self.read_unit

    def read(self, box: Box, out: Array) -> None:
        with self._opened() as array:
            values = np.asanyarray(array[_index(box)])
        if not self.ignores_masks and has_masked_elements(values):
            raise InvalidArgumentError(
                f"This {self.label} has masked elements, and would lose its mask on a device. "
                f"Read it, and pass its .filled() or its .data and .mask separately."
            )
        if values.shape != out.shape:
            raise InvalidArgumentError(
                f"A slice of this {self.label} should have shape {out.shape}, but has "
                f"{values.shape}. Convert it with numpy.asarray first."
            )
        out[...] = values

    def write(self, box: Box, values: Array) -> None:
        with self._opened() as array:
            # A packed netCDF variable scales its values first, and only then do they fit its dtype.
            is_packed = hasattr(array, "scale_factor") or hasattr(array, "add_offset")
            array[_index(box)] = values if is_packed else values.astype(self.dtype, copy=False)

    def is_reachable(self) -> bool:
        with self._opened():
            return stamp_of(self._path) == self._stamp

    def _opened(self) -> Any:
        if self._reopen is None:
            return contextlib.nullcontext(self._array)
        return pickle.loads(self._reopen)()

    def _sent(self, reopen: Callable[[], Any], path: Any, stamp: Stamp) -> Store | None:
        """`reopen` goes as bytes, so that a rank which cannot load it can say so."""
        sent = copy.copy(self)
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            vars(sent).update(_array=None, _reopen=pickle.dumps(reopen), _path=path, _stamp=stamp)
            return sent
        return None

    def _unit(self, name: str) -> tuple[int, ...] | None:
        unit: Any = getattr(self._array, name, None)
        is_grid = _is_shape(unit) and len(unit) == len(self.shape) and all(unit)
        return tuple(map(int, unit)) if is_grid else None


class _Mapped(_Sliced):
    """A memory map that others cannot open. Its pages would count as the driver's memory."""

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        yield (base := self._array)
        while isinstance(base, np.ndarray):
            base = base.base
        if isinstance(base, mmap.mmap) and self._array.mode != "c":  # Its changes are only there.
            base.madvise(mmap.MADV_DONTNEED)


class _Zarr(_Sliced):
    def for_threads(self) -> Store:
        return self

    def for_processes(self) -> Store | None:
        """Only one in a folder. One in memory pickles too, but the ranks would write to copies."""
        if type(store := self._array.store).__name__ != "LocalStore":
            return None
        reopen = functools.partial(contextlib.nullcontext, self._array)
        return self._sent(reopen, store.root, stamp_of(store.root))


class _Hdf5(_Sliced):
    """An h5py dataset. Threads gain nothing, as h5py has one lock, which the driver may hold."""

    def read(self, box: Box, out: Array) -> None:
        if not out.flags.c_contiguous:
            return super().read(box, out)
        with self._opened() as dataset:
            dataset.read_direct(out, _index(box))

    def is_reachable(self) -> bool:
        """Importing a package such as hdf5plugin registers its filters in that process alone."""
        with self._opened() as dataset:
            plan, is_known = dataset.id.get_create_plist(), sys.modules["h5py.h5z"].filter_avail
            filters = [plan.get_filter(index)[0] for index in range(plan.get_nfilters())]
        return all(map(is_known, filters)) and super().is_reachable()

    def for_processes(self) -> Store | None:
        file, name = self._array.file, self._array.name
        if file.mode != "r" or file.driver != "sec2" or name is None:
            return None
        if self._array.is_virtual or self._array.external:  # Its data is in yet other files.
            return None
        reopen = functools.partial(_open_dataset, type(file), file.filename, name)
        return self._sent(reopen, file.filename, stamp_of(file.id.get_vfd_handle()))


@contextlib.contextmanager
def _open_dataset(file_type: Any, path: str, name: str) -> Iterator[Any]:
    with file_type(path, "r") as file:
        yield file[name]


def _store_for(x: Any) -> Store:
    if isinstance(x, np.memmap):
        if (file := file_behind(x)) is not None:
            return file
        store = _Mapped(x.T if x.flags.fnc else x)
        store.is_transposed = x.flags.fnc
        return store
    if _is_hdf5(x):
        return _Hdf5(x)
    return _Zarr(x) if "zarr" in _packages_of(x) and hasattr(x, "store") else _Sliced(x)


def _is_read_only(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return not x.flags.writeable
    return bool(x.file.mode == "r") if _is_hdf5(x) else getattr(x, "read_only", None) is True


def _is_hdf5(x: Any) -> bool:
    return "h5py" in _packages_of(x) and hasattr(x, "read_direct")


def _packages_of(x: Any) -> set[str]:
    return {str(base.__module__).partition(".")[0] for base in type(x).__mro__}


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(n, int | np.integer) for n in value)


def _index(box: Box) -> tuple[slice, ...]:
    return slices_of(box)[:-1]  # Not every library takes an ellipsis.
