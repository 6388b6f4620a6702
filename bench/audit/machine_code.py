"""Compiling recorded Triton launches ahead of time, with no GPU, and reading the machine code."""

import math
import re
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mocofast.base.errors import UsageError
from mocofast.bench.audit.instructions import Work, access_bits, count_instructions
from mocofast.bench.audit.occupancy import blocks_per_sm
from mocofast.data.parallel.workers import available_cores
from mocofast.kernels.dispatch import INTERPRETED
from mocofast.kernels.launch import Launch, for_architecture

_TYPE_NAMES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.uint8: "u8",
    torch.bool: "u1",
}
_OPTIONS = ("num_warps", "num_stages", "maxnreg")
_UNSPECIALISED = ("do_not_specialize", "do_not_specialize_on_alignment")


class Variant(NamedTuple):
    """One specialisation of a Triton kernel: its name, argument types, constants and alignments.

    Triton compiles a kernel separately for arguments that are None, 1, or multiples of 16.
    """

    name: str
    types: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    multiples_of_16: tuple[str, ...]

    @classmethod
    def of(cls, launch: Launch) -> "Variant":
        types, constants, multiples_of_16 = {}, dict(launch.constants), []
        general, of_any_alignment = (_option(launch.kernel, name) for name in _UNSPECIALISED)
        for name, value in zip(launch.kernel.arg_names, launch.args, strict=False):
            # `loop_bound` may have wrapped the value in a `tl.constexpr`.
            value = value.value if isinstance(value, tl.constexpr) else value
            if isinstance(value, Tensor):
                types[name] = f"*{_TYPE_NAMES[value.dtype]}"
                # The allocator aligns the storage, so only the offset decides the alignment.
                value = value.storage_offset() * value.itemsize
            elif isinstance(value, float):
                types[name] = "fp32"
            elif value is None or (value == 1 and name not in general):
                constants[name] = value
            else:
                types[name] = "i32" if value < 2**31 else "i64"
            if (
                isinstance(value, int)
                and value % 16 == 0
                and name not in general + of_any_alignment
            ):
                multiples_of_16.append(name)
        fields = types.items(), constants.items(), multiples_of_16
        return cls(launch.kernel.fn.__name__, *map(tuple, fields))

    def __str__(self) -> str:
        arguments = [
            f"{name}: {kind}{' % 16 == 0' if name in self.multiples_of_16 else ''}"
            for name, kind in self.types
        ]
        arguments += [f"{name}={value}" for name, value in self.constants]
        return f"{self.name}({', '.join(arguments)})"


@dataclass
class Uses:
    """A Triton kernel, and the sizes of all recorded launches of one of its compiled variants.

    It keeps no reference to the launches' tensors, which would distort the audit's peak memory.
    """

    kernel: Any
    launches: list[Work] = field(default_factory=list)


def add_launch(variants: dict[Variant, Uses], launch: Launch) -> Variant:
    """Record the size of `launch` in `variants`, and return the variant that it belongs to."""
    variant = Variant.of(launch)
    values = dict(zip(launch.kernel.arg_names, launch.args, strict=False))
    arguments = [values[name] for name, _ in variant.types]
    elements = tuple(each.numel() if isinstance(each, Tensor) else 0 for each in arguments)
    work = Work(math.prod(launch.grid), launch.flops, elements)
    variants.setdefault(variant, Uses(launch.kernel)).launches.append(work)
    return variant


def _option(kernel: Any, name: str) -> list[str]:
    """Return the argument names that `triton.jit` was given for the option `name`.

    An example is `do_not_specialize`. Triton's interpreter keeps such options in `kernel.kwargs`.
    """
    return list((kernel.kwargs.get(name) if INTERPRETED else getattr(kernel, name)) or ())


class _Source(ASTSource):  # type: ignore[misc]
    """A Triton `ASTSource` that lets only one thread at a time parse a kernel's Python source.

    Python 3.11's `ast.parse` counts its depth in a variable that all threads share. If the garbage
    collector lets another thread start parsing, one of them raises a SystemError. The compiler's
    later stages take most of the time, and still run side by side.
    """

    _parsing = threading.Lock()

    def hash(self) -> Any:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def _compile(arch: int, variant: Variant, kernel: Any) -> Any:
    constants = for_architecture(dict(variant.constants), arch)
    options = {name: constants.pop(name) for name in _OPTIONS if name in constants}
    signature = dict.fromkeys(kernel.arg_names, "constexpr") | dict(variant.types)
    hints = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name in variant.multiples_of_16
    }
    source = _Source(kernel, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)


def _widths(sass: str, instructions: str) -> dict[int, int]:
    """Count the SASS instructions that match the regex `instructions`, by the bits each moves."""
    bits = Counter(map(access_bits, re.findall(rf"\b(?:{instructions})(?:\.\w+)+", sass)))
    return dict(sorted(bits.items(), reverse=True))


def _inspect(arch: int, variant: Variant, uses: Uses) -> dict[str, Any]:
    """Compile one kernel variant for `arch`, and return its resource use and instruction counts."""
    compiled = _compile(arch, variant, uses.kernel)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", sass))
    # This pattern captures the integer width of the offsets in each tile of pointers into a 16-bit
    # array. Activations are such arrays.
    tiles = r"tt\.addptr .* : tensor<\d+x(?!1x)\d+x!tt\.ptr<b?f16>>, tensor<[\dx]+xi(\d+)>"
    registers, shared, warps = (
        int(usage["REG"]),
        compiled.metadata.shared,
        compiled.metadata.num_warps,
    )
    count = count_instructions(sass, compiled.asm["ttir"], threads=32 * warps)
    return {
        "kernel": variant.name,
        "variant": str(variant),
        "arch": f"sm_{arch}",
        "launches": len(uses.launches),
        "registers": registers,
        "spill_bytes": int(usage["STACK"]),
        "shared_bytes": shared,
        "blocks_per_sm": blocks_per_sm(arch, registers, shared, warps),
        "loop_instructions": count.loop,
        "outputs_a_turn": count.outputs_a_turn,
        "outputs": count.outputs(uses.launches),
        "instructions_per_output": count.per_output(uses.launches),
        "load_bits": _widths(sass, "LDG|LDGSTS"),
        "pipelined": "LDGSTS" in sass,  # LDGSTS is the machine code for `cp.async`.
        "store_bits": _widths(sass, "STG"),
        "matrix": sorted(set(re.findall(r"\b(HGMMA|HMMA|UTC\w*MMA)\b", sass))),
        "offset_bits": sorted({int(bits) for bits in re.findall(tiles, compiled.asm["ttir"])}),
    }


def variants_of(launches: Iterable[Launch]) -> dict[Variant, Uses]:
    """Group the launches by the compiled kernel variant that each one needs."""
    variants: dict[Variant, Uses] = {}
    for launch in launches:
        add_launch(variants, launch)
    return variants


def inspect_variants(
    variants: dict[Variant, Uses], architectures: list[int]
) -> list[dict[str, Any]]:
    """Compile every kernel variant for every GPU architecture, and return a report on each.

    A report gives the registers, spills, shared memory, occupancy and instruction counts.
    """
    if INTERPRETED:
        raise UsageError("Unset TRITON_INTERPRET: interpreted kernels cannot be compiled.")
    with ThreadPoolExecutor(available_cores()) as pool:
        return [
            entry
            for arch in architectures
            for entry in pool.map(partial(_inspect, arch), variants.keys(), variants.values())
        ]
