"""Run the kernels for other instruction sets: those of x86 that this CPU also has, and Arm's under qemu.

An emulated launch copies its operands into an image file. That has eight int64s of header, a kind for each word of the
operators (a number, an offset in the image, or an operator's index), the words, and the operands' memory.
"""

import ctypes
import shutil
import subprocess
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from llvmlite import binding

from spec_plugins.kernels import native, operands, program
from spec_plugins.kernels.sizes import SCRATCH_BYTES, WIDTH

ARM = native.Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+dotprod", 4, "sdot")
X86 = {
    "AVX2": (8, "maddubs", "+avx2,+fma,+f16c"),
    "AVX2-VNNI": (8, "vnni", "+avx2,+fma,+f16c,+avxvnni"),
    "AVX-512": (16, "maddubs", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl"),
    "AVX-512-VNNI": (16, "vnni", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"),
}
NAMES = [*X86, "NEON"]
_BASE = 1 << 38  # where the emulated process maps the image
_COMPILER, _QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64-static"
_folder = tempfile.TemporaryDirectory()
_symbols = []


def use(name, monkeypatch):
    """Run the kernels for this instruction set until the test ends, or skip the test."""
    if (host := native.cpu()) is None:
        pytest.skip("the kernels do not run on this machine")
    if name in X86:
        lanes, dot, features = X86[name]
        has = set(host.features.split(","))
        if "+avxvnni" not in has:  # AVX-512 has the same instructions on narrow registers
            features = features.replace("+avxvnni", "+avx512vl,+avx512vnni")
        if not has.issuperset(features.split(",")):
            pytest.skip(f"this CPU has no {name}")
        machine = replace(host, name="x86-64", features=features, lanes=lanes, dot=dot)
        monkeypatch.setattr(native, "cpu", lambda: machine)
    elif not host.is_arm:
        if not (shutil.which(_COMPILER) and shutil.which(_QEMU)):
            pytest.skip("needs Debian's gcc-aarch64-linux-gnu and qemu-user-static")
        _emulate_arm(monkeypatch)


def object_code(source, machine):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module, target = native.optimized(source, machine, jit=False)
    return target.emit_object(module), [each.name for each in module.functions if not each.is_declaration]


class _ArmModule:
    def __init__(self, machine, *generator):
        code, names = object_code(native.source(machine, *generator), machine)
        path = Path(_folder.name, f"{len(_symbols)}.o")
        path.write_bytes(code)
        subprocess.run([_COMPILER, "-shared", "-nostdlib", "-Wl,-z,defs", path, "-o", f"{path}.so"], check=True)
        self.operators = {name: len(_symbols) + index for index, name in enumerate(names)}
        _symbols.extend(f"{path}.so:{name}" for name in names)


@cache
def _executable():
    path = Path(_folder.name, "emulator")
    defines = f"-DBASE={_BASE}", f"-DWIDTH={WIDTH}"
    subprocess.run(
        [_COMPILER, "-O1", *defines, Path(__file__).with_suffix(".c"), "-o", path, "-ldl", "-lpthread"], check=True
    )
    return path


def _emulate_arm(monkeypatch):
    """An image is a header, a program's words, and each storage that they reach. Tables may hold addresses too."""
    storages, tables, construct = {}, set(), operands.Operand.__init__

    def noting(operand, tensor):
        construct(operand, tensor)
        storages[operand.extent] = operand.storage
        if operand.dtype is torch.long:
            tables.add(operand.extent)

    def launch(words, scratch_bytes=0):
        words = np.array(words)
        used = list(dict.fromkeys([native.compiled("dispatch")["run"], *words[::WIDTH]]))
        words[::WIDTH] = [used.index(operator) for operator in words[::WIDTH]]
        header = np.array([len(words), -(-max(scratch_bytes, SCRATCH_BYTES) // 64) * 64, *[0] * 6])
        parts, offsets, pending = [header, words], {}, [words]
        while pending:
            table = pending.pop()
            for start, size in sorted(storages, key=lambda extent: -extent[1]):
                if (inside := (table >= start) & (table < start + size)).any():
                    if (start, size) not in offsets:
                        offsets[start, size] = sum(part.nbytes for part in parts)
                        parts.append(
                            np.frombuffer(bytearray(ctypes.string_at(start, size) + bytes(-size % 8)), np.int64)
                        )
                        pending += parts[-1:] * ((start, size) in tables)
                    table[inside] += _BASE + offsets[start, size] - start
        image = Path(_folder.name, "image")
        image.write_bytes(b"".join(part.tobytes() for part in parts))
        command = [_QEMU, "-L", "/usr/aarch64-linux-gnu", _executable(), image, *(_symbols[each] for each in used)]
        subprocess.run(command, check=True)
        result = image.read_bytes()
        for ((start, size), offset), before in zip(offsets.items(), parts[2:], strict=True):
            if result[offset : offset + size] != before.tobytes()[:size]:  # a table of addresses is only read
                ctypes.memmove(start, result[offset : offset + size], size)

    monkeypatch.setattr(operands.Operand, "__init__", noting)
    monkeypatch.setattr(native, "cpu", lambda: ARM)
    monkeypatch.setattr(native, "Module", _ArmModule)
    monkeypatch.setattr(program, "_starter", lambda *arguments: (partial(launch, *arguments), None))
