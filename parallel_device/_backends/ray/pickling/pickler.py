"""Pickling for the trip to a worker and back. Tensors travel as keys, and arrays without a copy."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import random
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast

import cloudpickle
import numpy as np

from parallel_device._backends.ray.pickling import users_code
from parallel_device._backends.ray.pickling.annotations import REDUCERS, add_annotations
from parallel_device._backends.ray.pickling.identity import ImportedGlobals, with_one_identity
from parallel_device._base.arrays import Array, Proxy, Shape
from parallel_device._rank.context import refuse_inside_step
from parallel_device._rank.handles import Handle, Owner, record_of
from parallel_device._rank.layout import Layout

_SMALL_BYTES = 32 * 1024
# The functions and classes of these packages that travel by name, which is slow to find out.
_PACKAGES = {"parallel_device", "numpy", "optree", "cloudpickle", "builtins"}
_METHODS = types.MethodType, types.BuiltinMethodType
_GLOBAL_GENERATORS = {id(cast(Any, m.random).__self__): m for m in (random, np.random)}
_by_name: set[object] = set()
_drivers_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Pickled(NamedTuple):
    data: bytes
    buffers: list[Array]  # The large arrays, which Ray moves through its object store.
    ray_objects: Sequence[Any] = ()  # Only Ray's own pickling keeps these alive and usable.

    def compact(self) -> Payload:
        """Ray moves plain bytes much faster than any other object."""
        return self if self.buffers or self.ray_objects else self.data


Payload = bytes | Pickled


class _HeldOnWorkers:
    """Something that the workers keep under `key` for as long as the driver keeps this."""

    def __init__(self, key: object, release: Callable[[object], None]) -> None:
        self.key = key
        self._release = release

    def __del__(self) -> None:
        self._release(self.key)


class HeldParts(_HeldOnWorkers, list[Any]):
    """A tensor's parts, as descriptions."""

    widened: np.dtype[Any] | None = None  # What the workers have yet to cast their strings to.


class HeldFunction(_HeldOnWorkers):
    pickled: Pickled
    handles: list[Handle]  # What it has captured.

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("Only the workers can call this.")


class _LargeArrays:
    def __init__(self, in_band_bytes: float) -> None:
        self.set_aside: list[Array] = []
        self._room = in_band_bytes

    def stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes <= _SMALL_BYTES:
            return True
        self._room -= raw.nbytes
        if self._room < 0:
            self.set_aside.append(np.frombuffer(raw, np.uint8))
        return self._room >= 0


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, layout: Layout | None = None, is_lasting: bool = False, in_band_bytes: float = 0
    ) -> None:
        """Small arrays go inside the pickle, and so do the first `in_band_bytes` of larger ones."""
        self._file = io.BytesIO()
        self._large = _LargeArrays(in_band_bytes)
        self._layout = layout
        self._is_lasting = is_lasting
        self._namespaces: dict[int, dict[str, Any]] = {}
        # The caller keeps these alive until the workers are done with the pickle.
        self.handles: list[Handle] = []
        self.imports: set[str] = set()  # The user's modules that it refers to by name.
        self.late_imports: set[str] = set()  # Those that its functions import as they run.
        self.shared = ""  # A module whose copy is to go into the imported one.
        self._ray_objects: list[Any] = []
        super().__init__(self._file, 5, self._large.stays_in_band)

    def dumps(self, value: Any) -> Pickled:
        self.dump(value)
        return Pickled(self._file.getvalue(), self._large.set_aside, self._ray_objects)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is FunctionType or kind is type:
            return NotImplemented if obj in _by_name else self._reduce_definition(obj)
        if kind is np.ndarray and not obj.dtype.hasobject:
            if not obj.nbytes:
                return np.ndarray, (obj.shape, obj.dtype)
            # NumPy's own pickling copies strided arrays twice, and may change the byte order.
            order: Any = "F" if obj.flags.fnc else "C"
            raw: Any = obj.ravel(order).view(np.uint8)
            if raw.nbytes > _SMALL_BYTES:
                raw.setflags(write=False)  # As Ray's store would leave it, whichever way it goes.
            return _array, (pickle.PickleBuffer(raw), obj.dtype, obj.shape, order)
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle would drop the file's name.
        if kind is users_code.CACHED and users_code.travels_by_value(obj):
            return users_code.with_empty_cache, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, Handle) and self._layout is not None:
            return self._reduce_handle(obj, self._layout)
        if isinstance(obj, Proxy) and self._layout is not None:
            return obj._for_step()  # noqa: SLF001
        if kind is functools.cached_property:  # It has a lock.
            return kind, (obj.func,), {"attrname": obj.attrname}
        if kind in _METHODS and (module := _GLOBAL_GENERATORS.get(id(obj.__self__))):
            return getattr, (module, obj.__name__)  # Not a copy, which `seed` would miss.
        if kind in REDUCERS:
            return REDUCERS[kind](obj)
        if kind is ModuleType:
            self._note_import(obj.__name__)
        ray = sys.modules.get("ray")  # A rank of an MPI job does without it.
        if ray is not None and isinstance(obj, ray.ObjectRef | ray.actor.ActorHandle):
            if self._layout is None:
                raise pickle.PicklingError("Ray's objects travel only from the driver.")
            self._ray_objects.append(obj)
            return _ray_object, (len(self._ray_objects) - 1,)
        if isinstance(obj, HeldFunction):
            return _look_up, (obj.key, 0, None, None)
        if isinstance(obj, Owner):
            return _AbsentEngine, (obj.layout.names,)
        return self._reduce_definition(obj) if isinstance(obj, type) else NotImplemented

    def _reduce_handle(self, handle: Handle, layout: Layout) -> Any:
        record = record_of(handle)
        record.check_on(layout)
        record.wait()
        self.handles.append(handle)
        # A worker that replaced a dead one has to make its resource anew.
        may_be_lost = self._is_lasting or record.generation < record.owner.generation
        spares = list(record.parts) if may_be_lost and record.is_resource() else None
        return _look_up, (record.parts.key, record.generation, spares, record.parts.widened)

    def _reduce_definition(self, definition: Any) -> Any:
        if isinstance(definition, type):
            if self._layout is not None:
                _drivers_classes.add(definition)
        elif hasattr(definition, "_is_autograd_primitive"):
            from parallel_device._backends.ray.pickling.primitives import reduce_primitive

            has_name = super().reducer_override(definition) is NotImplemented
            return NotImplemented if has_name else reduce_primitive(definition)
        elif users_code.travels_by_value(definition):
            self.late_imports |= users_code.imports_in(definition.__code__)
            module = definition.__globals__.get("__name__")
            definition = users_code.with_modules_hidden(definition, self._namespaces)
            if module == self.shared:
                imported = ImportedGlobals(__name__=module)
                self.globals_ref.setdefault(id(definition.__globals__), imported)
        reduced = super().reducer_override(definition)
        if reduced is not NotImplemented:
            if not isinstance(definition, type):
                return reduced
            if len(reduced) > 2:  # It travels by value, and this is its state.
                add_annotations(definition, reduced[2][0])
            is_shared = definition.__module__ == self.shared
            return with_one_identity(definition, reduced) if is_shared else reduced
        if str(definition.__module__).partition(".")[0] in _PACKAGES:
            _by_name.add(definition)
        self._note_import(definition.__module__)
        return reduced

    def _note_import(self, module: str) -> None:
        is_named = self._layout is not None and module in sys.modules
        if is_named and users_code.is_users(module) and not users_code.is_by_value(module):
            self.imports.add(module)


def unpickle(pickled: Payload, look_up: Callable[..., Any] | None = None) -> Any:
    """`look_up(key, generation, spares, widened)` supplies what the worker holds."""
    data, buffers, ray_objects = (pickled, [], ()) if isinstance(pickled, bytes) else pickled
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.look_up, unpickler.ray_objects = look_up, ray_objects
    return unpickler.load()


class _Unpickler(pickle.Unpickler):
    look_up: Callable[..., Any] | None
    ray_objects: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate":
            # cloudpickle would overwrite a class that comes home with copies of its own methods.
            return lambda cls, state: cls if cls in _drivers_classes else found(cls, state)
        if found is _ray_object:
            return self.ray_objects.__getitem__
        return self.look_up if found is _look_up else found


class _AbsentEngine:
    """What a captured device has in place of its engine, on a worker."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.layout = SimpleNamespace(names=names, size=len(names))

    def __getattr__(self, name: str) -> NoReturn:
        refuse_inside_step()


def _look_up(*args: object) -> NoReturn:
    raise NotImplementedError("The unpickler puts the worker's own function in place of this one.")


def _ray_object(index: int) -> NoReturn:
    raise NotImplementedError("The unpickler puts its own function in place of this one.")


def _array(buffer: Any, dtype: np.dtype[Any], shape: Shape, order: Any) -> Array:
    array = np.ndarray(shape, dtype, buffer, order=order)
    return array if array.flags.aligned else array.copy(order="K")
