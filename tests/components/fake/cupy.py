"""A `cupy` for the real GPU component to run over: the strict stand-in, on two cards with streams.

Rendered kernels are compiled for the host. Work is done at once, but counts as queued until its
stream is waited for. To use it before that from another stream is an error, and so is to use
another card's memory.
"""

import threading
import types
import weakref

import host_cuda
import numpy as np
import strict

CARDS, CARD_BYTES = 2, 2**32


class _Current(threading.local):
    def __init__(self):
        self.cards, self.streams = [0], []

    @property
    def stream(self):
        """None for the default one."""
        return next((own for own in self.streams[::-1] if own.card == self.cards[-1]), None)


_current, _streams = _Current(), weakref.WeakSet()


class Device:
    def __init__(self, device=None):
        self.id = _current.cards[-1] if device is None else device

    def __eq__(self, other):
        return self.id == other.id

    def __enter__(self):
        _current.cards.append(self.id)

    def __exit__(self, *error):
        _current.cards.pop()

    def synchronize(self):
        for stream in list(_streams):
            if stream.card == self.id:
                stream.synchronize()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.card, self.waits = _current.cards[-1], 0
        _streams.add(self)

    def __enter__(self):
        assert self.card == _current.cards[-1], "The stream is another card's."
        _current.streams.append(self)

    def __exit__(self, *error):
        _current.streams.pop()

    def synchronize(self):
        self.waits += 1


class OutOfMemoryError(MemoryError):
    pass


class Watcher(strict.Watcher):
    def __init__(self):
        self._written = {}  # By the id of the memory: its card, the stream, and that one's waits.

    def calls(self, name, args, kwargs):
        if name in ("empty", "zeros") and np.prod(args[0], dtype=float) > CARD_BYTES:
            raise OutOfMemoryError("Out of memory allocating that many bytes.")

    def reads(self, data, may_be_far=False):
        card, stream, waits = self._written[id(_memory_of(data))]
        assert may_be_far or card == _current.cards[-1], "The array is on another card."
        is_done = stream in (None, _current.stream) or stream.waits > waits
        assert is_done, "Another stream may still be writing the array."

    def writes(self, data):
        if (key := id(memory := _memory_of(data))) in self._written:
            self.reads(data)
        else:
            weakref.finalize(memory, self._written.pop, key)
        stream = _current.stream
        self._written[key] = _current.cards[-1], stream, stream and stream.waits

    def device_of(self, data):
        written = self._written.get(id(_memory_of(data)))
        return written and Device(written[0])


def _memory_of(data):
    return data if not isinstance(data.base, np.ndarray) else _memory_of(data.base)


class ElementwiseKernel(host_cuda.Elementwise):
    def __call__(self, *args, block_size=128):
        super().__call__(*map(strict.unwrap, args))
        for out in args[len(self._inputs) :]:
            strict.watcher.writes(out._data)


class ReductionKernel(host_cuda.Reduction):
    def __call__(self, *args, axis=None, keepdims=False):
        total = super().__call__(*map(strict.unwrap, args), axis=axis, keepdims=keepdims)
        return strict.StrictArray(total)


def get_default_memory_pool():
    return types.SimpleNamespace(free_all_blocks=lambda stream=None: None)


def is_available():
    return True


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(strict.xp, name)


cuda = types.SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: _current.stream,
    memory=types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
    runtime=types.SimpleNamespace(
        getDeviceCount=lambda: CARDS, getDeviceProperties=lambda card: {"name": b"a fake"}
    ),
)
strict.watcher = watcher = Watcher()
