"""The step list: a program as plain data, between the graph and whatever runs it.

The executor interprets it on a CPU, and IREE's host program is printed from it. Lengths and offsets count bytes.
Dispatches, copies and fills may overlap in time unless a barrier or a read stands between them.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from ortkiln.graph import dims
from ortkiln.graph.dims import Atom, Dim, Shape
from ortkiln.steps.guard import Guard

# What the caller gives beside the input symbols, so that one compilation serves every device of a kind.
THREADS = dims.symbol("threads", 1, 2**16)
MOST_ITERATIONS = dims.symbol("most_iterations", 0, 2**62)  # that a GPU allows the loops of one thread
ROUND = dims.symbol("round")  # counts the calls of a kernel that is called again and again


class Memory(enum.Enum):
    STATUS = enum.auto()  # an int32 in which a kernel leaves a failure's position plus 1
    WEIGHT = enum.auto()
    INPUT = enum.auto()
    OUTPUT = enum.auto()  # of those that the caller allocates before the run
    SLOT = enum.auto()  # holds one intermediate tensor after another, and is kept between runs


class Buffer(NamedTuple):
    memory: Memory
    number: int = 0


STATUS_BUFFER = Buffer(Memory.STATUS)


@dataclass(frozen=True)
class Reserve:
    """Grows a slot. Only its first `keep` bytes survive that."""

    slot: Buffer
    length: Dim
    keep: Dim = 0


@dataclass(frozen=True)
class Dispatch:
    kernel: str
    grid: tuple[Dim, Dim, Dim]  # of workgroups; it may be empty
    sizes: Sequence[Dim]
    buffers: Sequence[Buffer]
    writes: Sequence[Buffer]  # those of the buffers that it changes
    node: int = 0  # whose result it computes, in the order of `Block.walk`
    work: Dim = 1  # in grains, each of which is worth handing to another thread


@dataclass(frozen=True)
class Copy:
    source: Buffer
    target: Buffer
    length: Dim
    offset: Dim = 0  # in the target


@dataclass(frozen=True)
class Fill:
    """Puts sizes at the start of a buffer, for a kernel that takes more than fit among its arguments."""

    target: Buffer
    sizes: Sequence[Dim]


@dataclass(frozen=True)
class Read:
    """Waits for all earlier steps, and binds symbols to int64 data."""

    source: Buffer
    symbols: Sequence[Atom]


@dataclass(frozen=True)
class Check:
    """Stops the run unless the condition holds. The failure of an earlier kernel wins."""

    condition: Dim
    failure: int  # a position among the guard's failures, or below 0 for a limit of the device


@dataclass(frozen=True)
class Barrier:
    pass


class BranchSize(NamedTuple):
    symbol: Atom
    values: tuple[Dim, Dim]  # at the end of each body


@dataclass(frozen=True)
class Branch:
    """Both bodies fill the same slots."""

    condition: Dim
    bodies: tuple[Steps, Steps]  # then, else
    exports: Sequence[BranchSize] = ()


class LoopSize(NamedTuple):
    inner: Atom  # in an iteration
    outer: Atom  # after the last
    first: Dim
    following: Dim  # at the end of an iteration


@dataclass(frozen=True)
class Loop:
    """Runs its body up to `trips` times: first if `enter` holds, and again if `proceed` does at the body's end."""

    trips: Dim
    enter: Dim
    proceed: Dim
    index: Atom
    count: Atom  # how many iterations ran
    bodies: tuple[Steps]
    varying: Sequence[LoopSize] = ()
    swaps: Sequence[tuple[Buffer, Buffer]] = ()  # slots that trade their memory after each iteration


@dataclass(frozen=True)
class Output:
    """Delivers a result that the caller could not allocate beforehand. These steps come last."""

    position: int
    source: Buffer
    shape: Shape
    length: Dim


Step: TypeAlias = Reserve | Dispatch | Copy | Fill | Read | Check | Barrier | Branch | Loop | Output
Steps: TypeAlias = Sequence[Step]


class Update(NamedTuple):
    """An output that may be bound to an input's memory, and then only extends it, as with a cache of keys."""

    input: int
    output: int
    is_bound: Atom  # 1 in a run for which it is


@dataclass(frozen=True)
class StepList:
    guard: Guard  # has the input symbols, the shapes of inputs and in-place outputs, and the failures
    steps: Steps
    weights: int
    slots: int
    output_lengths: Sequence[Dim]
    updates: Sequence[Update] = ()


def bodies_of(step: Step) -> Sequence[Steps]:
    return step.bodies if isinstance(step, Branch | Loop) else ()


def walk(steps: Steps) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies_of(step):
            yield from walk(body)


def with_bodies(step: Step, change: Callable[[Steps], Steps]) -> Step:
    if isinstance(step, Branch):
        return replace(step, bodies=(change(step.bodies[0]), change(step.bodies[1])))
    return replace(step, bodies=(change(step.bodies[0]),)) if isinstance(step, Loop) else step


def buffers_of(step: Step) -> Sequence[Buffer]:
    """Those that the step names itself, without its bodies'."""
    match step:
        case Reserve():
            return [step.slot]
        case Dispatch():
            return step.buffers
        case Copy():
            return [step.source, step.target]
        case Fill():
            return [step.target]
        case Read() | Output():
            return [step.source]
        case Loop():
            return [slot for pair in step.swaps for slot in pair]
    return []


def with_buffers(step: Step, change: Callable[[Buffer], Buffer]) -> Step:
    match step:
        case Reserve():
            return replace(step, slot=change(step.slot))
        case Dispatch():
            return replace(step, buffers=list(map(change, step.buffers)), writes=list(map(change, step.writes)))
        case Copy():
            return replace(step, source=change(step.source), target=change(step.target))
        case Fill():
            return replace(step, target=change(step.target))
        case Read() | Output():
            return replace(step, source=change(step.source))
        case Loop():
            return replace(step, swaps=[(change(a), change(b)) for a, b in step.swaps])
    return step
