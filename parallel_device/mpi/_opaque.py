"""What MPI's classes have in common: an instance is a handle, which is null or has a target."""

from __future__ import annotations

from typing import Any, ClassVar, NoReturn, Self, TypeVar

from parallel_device._base.text import shorten
from parallel_device.mpi._errors import located, refusal, refuse

H = TypeVar("H", bound="Opaque")

_constants: dict[str, Opaque] = {}
_names: dict[int, str] = {}  # By the id of each.


class Opaque:
    """`Kind(other)` is a second handle on the target of `other`.

    A subclass may pass `other` on from its `__new__`, as under mpi4py, or from its `__init__`.
    """

    _target: Any = None
    _family: ClassVar[type[Opaque]]  # The class whose handles can stand for each other.
    _keyword: ClassVar[str]  # mpi4py's name for the argument of the constructor.

    def __init_subclass__(cls, keyword: str = "", **options: Any) -> None:
        super().__init_subclass__(**options)
        if keyword:
            cls._family, cls._keyword = cls, keyword
            for name in "py2f", "f2py", "toint", "fromint", "fromhandle":  # For C and Fortran.
                setattr(cls, name, staticmethod(refusal(f"MPI.{keyword.title()}.{name}")))

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self = object.__new__(cls)
        other = args[0] if args else kwargs.get(cls._keyword)
        if isinstance(other, cls._family):
            self._adopt(other)
        elif other is not None and cls.__init__ is Opaque.__init__:
            kind, given = cls._keyword.title(), shorten(repr(other))
            raise TypeError(located(f"Expected an MPI.{kind}, but got {given}."))
        return self

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        kind, other = type(self), args[0] if args else kwargs.get(self._keyword)
        # Python calls this with the first arguments, whatever a subclass's `__new__` made of them.
        is_settled = kind.__init__ is Opaque.__init__ or (self and kind.__new__ != Opaque.__new__)
        if not is_settled and isinstance(other, self._family):
            self._adopt(other)

    def __bool__(self) -> bool:
        return self._target is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._family):
            return NotImplemented
        return bool(self._target == other._target)

    def __hash__(self) -> int:
        return hash(self._target)

    def __copy__(self) -> Self:
        return handle_on(type(self), self._target)

    def __reduce__(self) -> tuple[Any, ...]:
        if (name := _names.get(id(self))) is not None:
            return _constant, (name,)
        for name, constant in _constants.items():
            if constant._family is self._family and constant._target == self._target:
                return _constant, (name, type(self))
        return self._reduce_target()

    def free(self) -> None:
        """Make the handle null. Unlike `Free`, this accepts a null or predefined one."""
        if id(self) not in _names:
            self._target = None

    @property
    def handle(self) -> NoReturn:
        refuse(f"MPI.{self._keyword.title()}.handle")

    def _reduce_target(self) -> tuple[Any, ...]:
        raise ValueError(f"Only a predefined MPI.{self._keyword.title()} can be pickled.")

    def _adopt(self, other: Any) -> None:
        self._target = other._target


def handle_on(kind: type[H], target: Any) -> H:
    handle = object.__new__(kind)  # A user's subclass may have any constructor.
    handle._target = target
    return handle


def predefine(name: str, kind: type[H], target: Any = None) -> H:
    """A constant of the module, which pickles as its name and is never freed."""
    handle = _constants[name] = handle_on(kind, target)
    _names[id(handle)] = name
    return handle


def _constant(name: str, kind: type[Opaque] | None = None) -> Opaque:
    return _constants[name] if kind is None else handle_on(kind, _constants[name]._target)
