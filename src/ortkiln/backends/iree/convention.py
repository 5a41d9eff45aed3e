"""How a host program is called. Compiled models hold such programs, so this is part of their format.

`main` takes what `arrange_arguments` lists. For each `Output` step it returns a buffer and the sizes of its axes.
A program that has the function `REPLAY` then returns its commands, which that function submits again, and whether one
of its slots has grown.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from ortkiln.graph.dims import Dim
from ortkiln.steps.records import Output, Read, StepList, walk

T = TypeVar("T")
# By a node's number, what a profile tells of it: the bytes that it moves, its depth, its operations, and its shape.
Notes: TypeAlias = Mapping[int, Sequence[Dim]]

REPLAY = "replay"
CHECK_FAILED = "check failed:"  # an assertion's message, before the failure's position
# The status is memory that the host and the device both reach. It starts with two int32, or four with notes:
# - a failure's position plus 1;
# - whether long loops should call the debug sink, in which the caller handles signals and clears this to stop the run;
# - whether to submit each node's kernels by themselves, between two messages to the sink;
# - that node's number.
# From `SIZES_OFFSET` on it holds the sizes that the host is reading, or those of the node's notes that are dynamic.
STATUS_SIGNALS, STATUS_LENGTH = 1, 2
STATUS_PROFILED, STATUS_NODE = 2, 3
SIZES_OFFSET = 16
LAP_BEGINS, LAP_ENDS = "lap begins", "lap ends"
EMPTY_LAP = -1  # in place of a node


def arrange_arguments(
    *, weights: T, slots: T, status: T, tensors: Sequence[T], sizes: Sequence[T], threads: T, most_iterations: T
) -> list[T]:
    """`tensors` are the inputs and then the in-place outputs, and `sizes` the values of the input symbols."""
    return [weights, slots, status, *tensors, *sizes, threads, most_iterations]


def describe_call(steps: StepList, notes: Notes | None = None) -> dict[str, Any]:
    """What a caller must know, in JSON's types."""
    reads = [len(step.symbols) for step in walk(steps.steps) if isinstance(step, Read)]
    static = {
        str(node): [size if isinstance(size, int) else None for size in sizes] for node, sizes in (notes or {}).items()
    }
    in_place = list(steps.guard.in_place)
    return {
        "returned": [[step.position, len(step.shape)] for step in steps.steps if isinstance(step, Output)],
        # Pairs of an input and the in-place output that may update it where it lies.
        "reusable": [[update.input, in_place.index(update.output)] for update in steps.updates],
        "status_bytes": SIZES_OFFSET + 8 * max([0, *reads, *(sizes.count(None) for sizes in static.values())]),
        "notes": static,
    }
