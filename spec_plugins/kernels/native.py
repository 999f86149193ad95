"""Find this CPU's instruction set, and compile operators for it."""

import math
import platform
import sys
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any, Literal

from spec_plugins.kernels.code_files import stored_code

Dot = Literal["vnni", "maddubs", "sdot"]  # the instruction that multiplies bytes and sums them

_compiling = threading.RLock()


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str
    lanes: int  # floats in a vector register
    dot: Dot

    @property
    def is_arm(self) -> bool:
        return self.dot == "sdot"

    @property
    def has_bfloat16_dot(self) -> bool:
        return "+avx512bf16" in self.features.split(",")

    @property
    def multiplies_bfloat16(self) -> bool:
        """On AMD's cores that doubles the rate of products. It has not been timed on Intel's."""
        return self.has_bfloat16_dot and self.name.startswith("znver")

    @property
    def prefers_two_streams(self) -> bool:
        """AMD's cores read one or two runs of memory faster than a dozen: Zen 3 a little, and Zen 5 by half."""
        return self.name.startswith("znver")

    @property
    def registers(self) -> int:
        return 16 if self.lanes == 8 else 32


@cache
def cpu() -> Cpu | None:
    """This machine, or None where the kernels do not run: they need llvmlite, and AVX2 or Arm's dot product."""
    try:
        from llvmlite import binding

        triple = binding.get_process_triple()
        name = binding.get_host_cpu_name()
        if sys.platform == "darwin" and platform.machine() == "arm64":  # LLVM lists few features there
            return Cpu(triple, name, "+dotprod", 4, "sdot")
        has = binding.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError):
        return None
    if has.get("dotprod"):
        return Cpu(triple, name, has.flatten(), 4, "sdot")
    if not all(map(has.get, ("avx2", "fma", "f16c"))):
        return None
    lanes, vnni = (16, "avx512vnni") if has.get("avx512bw") else (8, "avxvnni")
    return Cpu(triple, name, has.flatten(), lanes, "vnni" if has.get(vnni) else "maddubs")


def lanes(*widths: int) -> int:
    """Return the most lanes that divide all `widths`. Only where there is a `cpu()`."""
    machine = cpu()
    assert machine is not None
    return math.gcd(machine.lanes, *widths)


def toolchain() -> list[str] | None:
    """Return what decides the machine code besides this package's source: the compiler, and the CPU's features."""
    machine = cpu()
    return None if machine is None else [version("llvmlite"), machine.features]


def source(machine: Cpu, generator: str, *arguments: Hashable) -> str:
    """Return the LLVM IR that a module of `codegen` builds."""
    return import_module(f"{__package__}.codegen.{generator}").build(machine, *arguments)


def optimized(text: str, machine: Cpu, jit: bool) -> tuple[Any, Any]:
    """Return the LLVM module of this IR, and the target that compiles it."""
    from llvmlite import binding

    target = _target(machine, jit)
    module = binding.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(target.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(target, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, target


def _target(machine: Cpu, jit: bool) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return binding.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.name, features=machine.features, opt=3, jit=jit, codemodel="jitdefault" if jit else "small"
    )


def _compile(machine: Cpu, generator: str, *arguments: Hashable) -> bytes:
    """Return a line with the operators' names, and then an object file."""
    module, target = optimized(source(machine, generator, *arguments), machine, jit=True)
    names = [function.name for function in module.functions if not function.is_declaration]
    return " ".join(names).encode() + b"\n" + target.emit_object(module)


class Module:
    """Owns the machine code of a generator's operators."""

    def __init__(self, machine: Cpu, generator: str, *arguments: Hashable) -> None:
        import llvmlite
        from llvmlite import binding

        subject = llvmlite.__version__, machine, generator, arguments
        names, _, code = stored_code(subject, partial(_compile, machine, generator, *arguments)).partition(b"\n")
        self._code = code  # LLVM reads it in place
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target(machine, jit=True))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.operators: dict[str, int] = {
            name: self._engine.get_function_address(name) for name in names.decode().split()
        }


_modules: dict[Hashable, Module] = {}


def compiled(generator: str, *arguments: Hashable) -> dict[str, int]:
    """Return the addresses of the operators that a module of `codegen` builds. Only where there is a `cpu()`."""
    machine = cpu()
    assert machine is not None
    key = machine, generator, arguments
    if key not in _modules:
        with _compiling:
            if key not in _modules:
                _modules[key] = Module(machine, generator, *arguments)
    return _modules[key].operators
