"""From LLVM's text to functions in this process. Only this file imports llvmlite."""

from __future__ import annotations

import hashlib
import re

import llvmlite
from llvmlite import binding as llvm

from parallel_device._kernels import cache

_EXPORTED = re.compile(r"^define (?!internal)[^@]*@(\w+)", re.MULTILINE)


class Jit:
    """Compiles modules and loads their code. Only one thread may use it at a time."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._identity = repr((llvm.get_process_triple(), processor, llvmlite.__version__))
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self._machine = target.create_target_machine(*processor, opt=2, jit=True)
        self._context = llvm.create_context()  # Numba may be using the global one.
        empty = llvm.parse_assembly("", self._context)
        self._engine = llvm.create_mcjit_compiler(empty, self._machine)

    def functions_of(self, text: str, may_compile: bool) -> dict[str, int] | None:
        """The addresses of a module's functions. None if it is not cached and may not compile."""
        key = hashlib.sha256((self._identity + text).encode()).hexdigest()
        symbols = {name: f"{name}_{key}" for name in _EXPORTED.findall(text)}
        if (code := cache.load(key)) is None:
            if not may_compile:
                return None
            cache.store(key, code := self._compile(text, symbols))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return {name: self._engine.get_function_address(own) for name, own in symbols.items()}

    def _compile(self, text: str, symbols: dict[str, str]) -> bytes:
        with llvm.parse_assembly(text, self._context) as module:
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            for name, symbol in symbols.items():
                module.get_function(name).name = symbol
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            # Memory sets the pace, so unrolling would only make compiling slower.
            options.loop_vectorization, options.loop_unrolling = True, False
            options.loop_interleaving = False
            builder = llvm.create_pass_builder(self._machine, options)
            builder.getModulePassManager().run(module, builder)
            return bytes(self._machine.emit_object(module))
