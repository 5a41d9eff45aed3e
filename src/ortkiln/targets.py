"""Processors that we compile for, and the instruction sets that kernels are generated from."""

from __future__ import annotations

import enum
import platform
from dataclasses import dataclass, replace
from functools import cache

from ortkiln.errors import OptionError
from ortkiln.native import shim

MOST_ROWS = 8  # of a tile, as each takes a register for its address


class Dot(enum.Enum):
    """A kind of multiplication that adds a group of products into each 32-bit lane."""

    FLOAT = ("float32", "float32", "f32", 1)
    BFLOAT16 = ("uint16", "uint16", "bf16", 2)
    INT16 = ("int16", "int16", "i16", 2)
    UINT8_INT8 = ("uint8", "int8", "i8", 4)
    INT8 = ("int8", "int8", "i8", 4)

    def __init__(self, left: str, right: str, element: str, group: int) -> None:
        self.left, self.right = left, right  # the NumPy types that hold the operands
        self.element, self.group = element, group


@dataclass(frozen=True)
class InstructionSet:
    """What a kernel generator needs to know of a vector unit."""

    name: str
    lanes: int  # float32 elements in a register
    registers: int
    tile_vectors: int  # the greatest width of the microkernel's tile
    dots: frozenset[Dot] = frozenset()  # those that are one instruction
    # Whether its dot products of uint8 and of bfloat16 also come as products of 2x2 matrices of words.
    has_matrices: bool = False

    def plus(self, *dots: Dot) -> InstructionSet:
        return replace(self, dots=self.dots.union(dots))

    @property
    def byte_dot(self) -> Dot:
        """The best for products of bytes. x86's own saturates at 16 bits, so without VNNI they are widened."""
        if Dot.UINT8_INT8 in self.dots:
            return Dot.UINT8_INT8
        return Dot.INT16 if Dot.INT16 in self.dots else Dot.INT8

    def tile_rows(self, vectors: int) -> int:
        """As many as leave a register for each loaded vector and one for a broadcast."""
        return min((self.registers - vectors - 1) // vectors, MOST_ROWS)


AVX512 = InstructionSet("avx512", lanes=16, registers=32, tile_vectors=4).plus(Dot.INT16)
AVX2 = InstructionSet("avx2", lanes=8, registers=16, tile_vectors=2).plus(Dot.INT16)
NEON = InstructionSet("neon", lanes=4, registers=32, tile_vectors=3)
_I8MM = replace(NEON, has_matrices=True).plus(Dot.INT8, Dot.UINT8_INT8)


@dataclass(frozen=True)
class Target:
    """A level of an architecture. Code depends on nothing finer, so machines of one level can share a cache."""

    name: str
    architecture: str  # as in LLVM's target triples
    cpu: str  # LLVM's name
    isa: InstructionSet | None  # without one, fused operators run in their portable form
    needs: frozenset[str] = frozenset()  # features, as Linux and native/loader/processor.c name them
    features: str = ""
    flushes_subnormals: bool = False  # whether kernels take them for zero

    @property
    def key(self) -> str:
        """Tells its code from that of every other target."""
        return f"{self.name}+flush" if self.flushes_subnormals else self.name

    @property
    def lanes(self) -> int:
        return self.isa.lanes if self.isa else 4

    @property
    def runs_here(self) -> bool:
        return all(map(_host_has, (self.architecture, *self.needs)))


_V2 = frozenset({"ssse3", "sse4_1", "sse4_2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_ARM = "+neon,+reserve-x18"

# The best of each architecture comes first.
TARGETS = (
    Target(
        "x86-64-v4-bf16",
        "x86_64",
        "x86-64-v4",
        AVX512.plus(Dot.UINT8_INT8, Dot.BFLOAT16),
        _V4 | {"avx512_vnni", "avx512_bf16"},
        "+avx512vnni,+avx512bf16",
    ),
    Target("x86-64-v4-vnni", "x86_64", "x86-64-v4", AVX512.plus(Dot.UINT8_INT8), _V4 | {"avx512_vnni"}, "+avx512vnni"),
    Target("x86-64-v4", "x86_64", "x86-64-v4", AVX512, _V4),
    Target("x86-64-v3-vnni", "x86_64", "x86-64-v3", AVX2.plus(Dot.UINT8_INT8), _V3 | {"avx_vnni"}, "+avxvnni"),
    Target("x86-64-v3", "x86_64", "x86-64-v3", AVX2, _V3),
    Target("x86-64-v2", "x86_64", "x86-64-v2", None, _V2),
    Target("x86-64", "x86_64", "x86-64", None),
    Target(
        "aarch64-bf16",
        "aarch64",
        "generic",
        _I8MM.plus(Dot.BFLOAT16),
        frozenset({"asimddp", "i8mm", "bf16"}),
        f"{_ARM},+dotprod,+i8mm,+bf16",
    ),
    Target("aarch64-i8mm", "aarch64", "generic", _I8MM, frozenset({"asimddp", "i8mm"}), f"{_ARM},+dotprod,+i8mm"),
    Target("aarch64-dot", "aarch64", "generic", NEON.plus(Dot.INT8), frozenset({"asimddp"}), f"{_ARM},+dotprod"),
    Target("aarch64", "aarch64", "generic", NEON, features=_ARM),
    Target("riscv64", "riscv64", "generic-rv64", None, features="+m,+a,+f,+d,+c"),
)


@cache
def _host_has(name: str) -> bool:
    return bool(shim.kiln_processor_has(name.encode()))


def find_target(name: str) -> Target:
    """The target of this name, or for `host` the best that this machine runs."""
    for target in TARGETS:
        if target.runs_here if name == "host" else target.name == name.replace("_", "-"):
            return target
    names = ", ".join(target.name for target in TARGETS)
    if name == "host":
        raise OptionError(f"this processor ({platform.machine()}) is none of {names}")
    raise OptionError(f"option 'target_cpu' is {name!r}; it must be host or one of {names}")
