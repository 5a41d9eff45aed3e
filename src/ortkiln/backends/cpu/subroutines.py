"""Turns code that differs only in its numbers into one function, which LLVM then compiles once.

A generator marks regions with `CpuKernel.shareable`. Regions that read alike, but for names and for constants that need
not be immediates, become calls. Only a constant that differs among them becomes an argument.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ortkiln.background import checkpoint

BEGIN, END = "// shareable after %v", "// end"  # The first is followed by the number of the last value before it.
_FEWEST_LINES = 30  # A function costs LLVM about as much.
_SPARE_REGISTERS = 3
_NAME, _SLOT = re.compile(r"(%\w+)"), re.compile(r"%slot(\d+)")
_CONSTANT, _CALL = " = arith.constant ", "llvm.call @"
_SPLAT = re.compile(r"dense<(\w+)> : vector<\d+x(f32)>")
_NUMBER = re.compile(rf": (i64|f32)$|{_SPLAT.pattern}")  # the literals that can be arguments
_ADAPTABLE = re.compile(r"(%\w+(, %\w+)* = )?(arith\.(?!div|rem)|scf\.|llvm\.(getelementptr|call @|intr\.fmuladd))")
_SUM = re.compile(r"= (arith\.(addi|subi)|llvm\.getelementptr)")


@dataclass
class Listing:
    """The lines of a kernel, from its parameters on."""

    lines: list[str]
    types: Mapping[str, str]  # of its values, by name
    calls: set[str] = field(default_factory=set)  # the subroutines that it needs, through others too

    def __post_init__(self) -> None:
        definitions = (line.partition(_CONSTANT) for line in self.lines)
        self.constants = {name: literal for name, found, literal in definitions if found}


class _Region(NamedTuple):
    kernel: Listing
    start: int  # the line of its first mark
    stop: int  # and of the second


class _Template(NamedTuple):
    """What the regions that share a subroutine have in common."""

    text: str
    parameters: tuple[str, ...]  # with their types
    constants: tuple[str, ...]  # the definitions of those that stay
    slots: tuple[str, ...]  # the types of the others


class _Use(NamedTuple):
    region: _Region
    arguments: list[str]
    constants: list[str]  # for each slot, the name in the region's kernel


def share_code(kernels: Sequence[Listing]) -> dict[str, str]:
    """The subroutines' texts by name. The kernels are changed to call them, the inner regions first."""
    subroutines: dict[str, str] = {}
    while regions := [region for kernel in kernels for region in _innermost_regions(kernel)]:
        bodies = [
            [line for line in kernel.lines[start + 1 : stop] if _CONSTANT not in line and line]
            for kernel, start, stop in regions
        ]
        lengths, uses = Counter(map(len, bodies)), defaultdict(list)
        for region, body in zip(regions, bodies, strict=True):
            checkpoint()
            if len(body) >= _FEWEST_LINES and lengths[len(body)] > 1:
                template, use = _abstract(region, body)
                uses[template].append(use)
        for kernel, start, stop in regions:
            kernel.lines[start] = kernel.lines[stop] = ""
        for template, alike in uses.items():
            if len(alike) > 1:
                name = f"shared.{len(subroutines)}"
                subroutines[name] = _outline(name, template, alike)
    return subroutines


def _innermost_regions(kernel: Listing) -> Iterator[_Region]:
    start = None
    for at in [at for at, line in enumerate(kernel.lines) if line.startswith("//")]:
        if kernel.lines[at] != END:
            start = at
        elif start is not None:
            yield _Region(kernel, start, at)
            start = None


def _abstract(region: _Region, body: Sequence[str]) -> tuple[_Template, _Use]:
    kernel, last_outside = region.kernel, int(region.kernel.lines[region.start].removeprefix(BEGIN))
    constants = kernel.constants
    names: dict[str, str] = {}
    fixed: dict[str, str] = {}
    slots: list[str] = []
    lines = []
    for line, has_room in zip(body, _room_for_numbers(body, constants), strict=True):
        parts = _NAME.split(line)
        for at in range(1, len(parts), 2):
            if (literal := constants.get(name := parts[at])) is None:
                parts[at] = names.get(name) or names.setdefault(name, f"%x{len(names)}")
            elif has_room and _NUMBER.search(literal):
                parts[at] = f"%slot{len(slots)}"
                slots.append(name)
            else:
                parts[at] = fixed.setdefault(literal, f"%fixed{len(fixed)}")
        lines.append("".join(parts))
    arguments = [name for name in names if not name.startswith("%v") or int(name[2:]) <= last_outside]
    template = _Template(
        "\n".join(lines),
        tuple(f"{names[name]}: {kernel.types[name]}" for name in arguments),
        tuple(f"{name}{_CONSTANT}{literal}" for literal, name in fixed.items()),
        tuple(constants[name].rpartition(" : ")[2] for name in slots),
    )
    return template, _Use(region, arguments, slots)


def _room_for_numbers(lines: Sequence[str], constants: Container[str]) -> list[bool]:
    """For each line, whether its constants cost no more in registers.

    A divisor does. So do an inner loop's displacements, if they are many.
    """
    room = [bool(_ADAPTABLE.match(line)) for line in lines]
    for loop in _innermost_loops(lines):
        sums = [
            at for at in loop if _SUM.search(lines[at]) and any(map(constants.__contains__, _NAME.findall(lines[at])))
        ]
        for at in sums if len(sums) > _SPARE_REGISTERS else ():
            room[at] = False
    return room


def _innermost_loops(lines: Sequence[str]) -> Iterator[range]:
    depth = 0
    opened: tuple[int, int] | None = None  # the line and the depth of the last loop, if it may be one
    for at, line in enumerate(lines):
        if "scf." in line or line.startswith(("else", "do", _CALL)):
            if "scf.for" in line or "scf.while" in line:
                opened = at, depth
            elif line.startswith(_CALL):
                opened = None
            depth += line.count("{") - line.count("}")
            if opened and depth == opened[1] and "scf.condition" not in line:
                yield range(opened[0] + 1, at)
                opened = None


def _outline(name: str, template: _Template, uses: Sequence[_Use]) -> str:
    """Makes the subroutine, and puts a call in the place of each region."""
    literals = [[use.region.kernel.constants[slot] for slot in use.constants] for use in uses]
    columns = list(zip(*literals, strict=True))
    names = {column: f"%number{number}" for number, column in enumerate(dict.fromkeys(columns))}
    parameters, lines = list(template.parameters), list(template.constants)
    passed: list[list[str]] = [[] for _ in uses]
    for column, value in names.items():
        if len(set(column)) == 1:
            lines.append(f"{value}{_CONSTANT}{column[0]}")
            continue
        scalars = [_SPLAT.sub(r"\1 : \2", literal) for literal in column]
        type_, scalar_type = column[0].rpartition(" : ")[2], scalars[0].rpartition(" : ")[2]
        parameters.append(f"{value}_scalar: {scalar_type}" if type_ != scalar_type else f"{value}: {type_}")
        if type_ != scalar_type:
            lines.append(f"{value} = vector.broadcast {value}_scalar : {scalar_type} to {type_}")
        for numbers, scalar in zip(passed, scalars, strict=True):
            numbers.append(scalar)
    text = _SLOT.sub(lambda slot: names[columns[int(slot[1])]], template.text)
    types = ", ".join(parameter.partition(": ")[2] for parameter in parameters)
    for ((kernel, start, stop), arguments, _), numbers in zip(uses, passed, strict=True):
        given = {f"%given{start}_{at}": number for at, number in enumerate(numbers)}
        kernel.constants.update(given)
        kernel.calls.add(name)
        # Other regions know their lines by number, so the text keeps its length.
        kernel.lines[start:stop] = [""] * (stop - start)
        kernel.lines[start] = "\n".join(f"{value}{_CONSTANT}{number}" for value, number in given.items())
        kernel.lines[stop] = f"{_CALL}{name}({', '.join([*arguments, *given])}) : ({types}) -> ()"
    return "\n".join([f"({', '.join(parameters)}) {{", *lines, text, "llvm.return }"])
