"""Prints results. Names in a model are anyone's text, so none is ever read as markup or as a terminal control."""

from __future__ import annotations

import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ortkiln.engines.engines import Progress
from ortkiln.engines.runner import FallbackEvent
from ortkiln.plans import Plan
from ortkiln.progress import terminal

if TYPE_CHECKING:
    from ortkiln.agreement.samples import InputSummary

INPUT_HEADERS = ("Input", "Type", "Shape", "Values", "Source")
_UNLIMITED_WIDTH = 2**20
_LISTED_INPUTS = 8  # a decoder has two for each layer


def plain(text: str) -> str:
    """The text on one line, with control characters spelled out."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def tally(names: Iterable[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "none"


def describe_input(summary: InputSummary) -> list[str]:
    """A row under `INPUT_HEADERS`."""
    source = "generated" if summary.is_generated else "given"
    return [summary.name, summary.type, str(list(summary.shape or ())), summary.values, source]


def describe_threads(threads: int) -> str:
    return counted(threads, "thread") if threads else "ONNX Runtime's default threads"


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(plain(text), style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    # A file or a pipe has no width to keep to, and whoever searches it needs each row on one line.
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def print_inputs(inputs: Sequence[InputSummary]) -> None:
    rows = list(map(describe_input, inputs))
    if rows:
        print_table(INPUT_HEADERS, rows[:_LISTED_INPUTS])
    if rest := rows[_LISTED_INPUTS:]:
        say(f"Not listed: {counted(len(rest), 'input')}.")


def print_json(document: object) -> None:
    print(json.dumps(_finite(document), indent=2))


def _finite(value: object) -> object:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_fallbacks(events: Iterable[FallbackEvent]) -> None:
    for event in events:
        say(f"Passed over {event.backend}: {event.error}", "yellow")


def describe_placement(plan: Plan, backend: str) -> str:
    taken = sum(len(partition.nodes) for partition in plan.partitions)
    nodes = counted(taken + len(plan.declined), "node")
    return f"{backend} runs {taken} of {nodes} ({percent(plan.share)}) in {counted(len(plan.partitions), 'partition')}."


def percent(share: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(round(share * 100, 6))}%"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A spinner with the latest message, on standard error and only if that is a terminal."""
    console = Console(stderr=True)
    if not console.file.isatty():
        yield lambda message: None
        return
    with terminal, console.status("Loading the model") as status:
        yield lambda message: status.update(Text(plain(message)))
