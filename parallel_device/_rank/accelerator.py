"""The base of components whose blocks are another library's arrays, in memory of their own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_device._base import nests
from parallel_device._base.arrays import Array, Block, DType, Shape, value_of
from parallel_device._kernels.kernel import FloatErrors, Kernel
from parallel_device._rank.adapter import Adapter
from parallel_device._rank.commands import Command
from parallel_device._rank.component import Component, keep, map_arguments
from parallel_device._rank.context import current
from parallel_device._rank.holdings import Holdings
from parallel_device._rank.news import Outputs


class Accelerator(Component, ABC):
    """A subclass gives `xp`, `launch`, `synchronize`, and the two copies.

    What a step gets for a block depends on its command. The user's code gets a copy, since blocks
    have no read-only flag and a failed step must change nothing. Our own code gets an `Adapter`.
    An array of a dtype that is not supported stays NumPy's for all.
    """

    is_host = False

    @abstractmethod
    def upload(self, array: Array) -> Block:
        """A new block with these values, whose dtype is supported."""

    @abstractmethod
    def download(self, block: Block) -> Array:
        """A new NumPy array with the block's values."""

    @abstractmethod
    def launch(
        self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block], in_place: bool
    ) -> FloatErrors:
        """`run_kernel`, for the library's own arrays, scalars, and only dtypes that it supports."""

    def supports(self, dtype: DType) -> bool:
        return dtype.char in "?bBhHiIlLqQefdFD" and dtype.isnative

    def from_host(self, array: Array) -> Block:
        return self.upload(array) if self.supports(array.dtype) else array

    def to_host(self, block: Block) -> Array:
        return self.download(block) if self._is_block(block) else np.asarray(block)

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return self.adapt((self.xp if self.supports(dtype) else np).empty(shape, dtype))

    def run_kernel(
        self, kernel: Kernel, inputs: Sequence[Any], outs: Sequence[Block], in_place: bool
    ) -> FloatErrors:
        dtypes = (own.dtype for own in kernel.code if isinstance(own.dtype, np.dtype))
        if all(map(self.supports, dtypes)):
            return self.launch(
                kernel, list(map(self._bare, inputs)), list(map(self._bare, outs)), in_place
            )
        self.note_fallback("kernel")
        results = [np.empty(out.shape, out.dtype) for out in outs]
        errors = super().run_kernel(kernel, list(map(self._fetch, inputs)), results, False)
        for out, result in zip(outs, results, strict=True):
            out[...] = result
        return errors

    def protect(self, block: Block) -> Block:
        return super().protect(block) if isinstance(block, np.ndarray) else block

    def writable(self, block: Block) -> Block:
        return super().writable(block) if isinstance(block, np.ndarray) else block

    def adapt(self, value: Any) -> Any:
        value = value_of(value)
        if not self._is_block(value):
            return value
        return Adapter(self, value, is_shared=current("adapt").holdings.runs_users_code)

    def for_step(self, array: Array) -> Any:
        block = self.from_host(array)
        return block if current("for_step").holdings.runs_users_code else self.adapt(block)

    def call(self, holdings: Holdings, command: Command, own: tuple[Any, ...]) -> Any:
        # `execute` marks NumPy's functions and ours as the user's too, but knows their structure.
        holdings.runs_users_code = command.runs_users_code and command.structure is None
        args, kwargs = map_arguments(lambda leaf: self.as_input(holdings, leaf), command, own)
        if command.fetches:
            result = nests.map_leaves(self._fetch, command.fn(*args, **kwargs))
        else:
            leaves, structure = nests.flatten(command.fn(*args, **kwargs))
            leaves = list(map(self.adapt, leaves))
            result = Outputs(list(map(self.store, keep(leaves, holdings.device_memory))), structure)
        self.synchronize()  # A step succeeds only once its kernels have.
        return result

    def as_input(self, holdings: Holdings, leaf: Any) -> Any:
        leaf = super().as_input(holdings, leaf)
        if not self._is_block(leaf):
            return leaf
        if holdings.runs_users_code:
            return leaf.copy(order="K")
        return Adapter(self, leaf)

    def store(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.protect(self.from_host(array))
        return self.protect(array.block) if isinstance(array, Adapter) else super().store(array)

    def _is_block(self, value: Any) -> bool:
        return isinstance(value, self.xp.ndarray)

    def _bare(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.upload(value)
        return value.block if isinstance(value, Adapter) else value

    def _fetch(self, leaf: Any) -> Any:
        return self.to_host(leaf) if isinstance(leaf, Adapter) or self._is_block(leaf) else leaf
