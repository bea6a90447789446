"""The component for an NVIDIA GPU: CuPy's arrays, on one card and one stream.

All of a rank's work is queued on its stream, from whichever thread. CuPy's pool gives freed memory
only to the stream that allocated it, so a rank may drop a block that its own kernels still use.
Only `transfer` reads another stream's block, and it waits both before and after.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from parallel_device._base.arrays import Array, Block, Shape, owner
from parallel_device._kernels import cuda
from parallel_device._kernels.code import identity_of
from parallel_device._kernels.kernel import Kernel
from parallel_device._rank.accelerator import Accelerator
from parallel_device._rank.adapter import Adapter
from parallel_device._rank.cards import cupy_for
from parallel_device.errors import ResourceExhaustedError

_THREADS_IN_GROUP = 256


class GpuComponent(Accelerator):
    """One rank's use of a card. Ranks that share a card have a stream each."""

    def __init__(self, card: int, name: str) -> None:
        self.xp, self._name = cupy_for(card, name), name
        self._device = self.xp.cuda.Device(card)
        with self._device:
            # It keeps in order with the default stream, which a user's own threads would use.
            self._stream = self.xp.cuda.Stream(non_blocking=False)

    @contextlib.contextmanager
    def activated(self) -> Iterator[None]:
        try:
            with self._device, self._stream:
                yield
        except self.xp.cuda.memory.OutOfMemoryError as error:
            raise ResourceExhaustedError(f"{self._name} is full. {error}") from error

    def synchronize(self) -> None:
        self._stream.synchronize()

    def await_users_work(self) -> None:
        self._device.synchronize()

    def upload(self, array: Array) -> Block:
        # `cupy.array` would pin a copy of the whole, and make a 0-d -0.0 into 0.0.
        with self.activated():
            block = self.xp.empty(array.shape, array.dtype, "F" if array.flags.fnc else "C")
            if array.size:
                block.set(np.asarray(array))
        # CUDA has taken the values by now, unless the memory is pinned, which NumPy's own is not.
        if not (isinstance(memory := owner(array), np.ndarray) and memory.flags.owndata):
            self.synchronize()
        return cast(Block, block)

    def download(self, block: Any) -> Array:
        with self.activated():
            return cast(Array, block.get(order="A"))

    def transfer(self, source: Adapter, target: Block) -> None:
        block: Any = source.block
        if block.device != self._device:  # Only one stretch of memory can go between cards.
            with source.card.activated():
                block = block if block.flags.c_contiguous else block.copy()
        cast(Accelerator, source.card).synchronize()
        with self.activated():
            target[...] = block if block.device == self._device else block.copy()
        self.synchronize()

    def take_over(self, value: Any) -> Block:
        block: Any = super().take_over(value)
        if block.device == self._device:
            return cast(Block, block)
        with block.device:
            block = block.copy()
            block.device.synchronize()
        with self.activated():
            own = block.copy()
        self.synchronize()
        return cast(Block, own)

    def can_launch(self, kernel: Kernel, reduction: np.ufunc | None = None) -> bool:
        return cuda.can_render(kernel, reduction)

    def launch(self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block]) -> None:
        _elementwise(self.xp, kernel)(*inputs, *outs, block_size=_THREADS_IN_GROUP)

    def launch_reduction(
        self, kernel: Kernel, inputs: Sequence[Any], ufunc: np.ufunc, axes: Shape
    ) -> Block:
        dtype = kernel.code[kernel.results[0]].dtype
        launcher, start = _reduction(self.xp, kernel, ufunc), dtype.type(identity_of(ufunc, dtype))
        return cast(Block, launcher(*inputs, start, axis=axes, keepdims=True))

    def close(self) -> None:
        # After a kernel's fault every call of CUDA's fails, and the user has been told of that.
        with contextlib.suppress(RuntimeError), self.activated():
            self.xp.get_default_memory_pool().free_all_blocks(self._stream)


@functools.lru_cache(maxsize=1024)
def _elementwise(cupy: Any, kernel: Kernel) -> Any:
    return cupy.ElementwiseKernel(**cuda.render_elementwise(kernel))


@functools.lru_cache(maxsize=1024)
def _reduction(cupy: Any, kernel: Kernel, ufunc: np.ufunc) -> Any:
    return cupy.ReductionKernel(**cuda.render_reduction(kernel, ufunc))
