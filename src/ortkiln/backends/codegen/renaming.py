"""Lets nodes that differ only in their symbols share kernels. Each If and Loop makes new ones for its sizes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from ortkiln.graph import dims
from ortkiln.graph.dims import Atom, Dim, Poly
from ortkiln.steps.calls import KernelCall
from ortkiln.steps.records import Check


def anonymous(description: Hashable) -> tuple[Hashable, list[Atom]]:
    """Nested tuples with their symbols numbered by age, and those symbols."""
    symbols = sorted(dims.symbols_of(_sizes_in(description)))
    numbered = {atom: dims.symbol(f"n{at:06}", atom.low, atom.high).dim for at, atom in enumerate(symbols)}
    return _substituted(description, numbered), symbols


def renamed(call: KernelCall, old: Sequence[Atom], new: Sequence[Atom]) -> KernelCall:
    if old == new:
        return call
    names = {before: after.dim for before, after in zip(old, new, strict=True)}
    grid, sizes, table, work = _substituted((call.grid, tuple(call.sizes), tuple(call.table), call.work), names)
    limits = [Check(dims.substitute(limit.condition, names), limit.failure) for limit in call.limits]
    return call._replace(grid=grid, sizes=sizes, table=table, work=work, limits=limits)


def _sizes_in(value: object) -> Iterator[Poly]:
    if isinstance(value, Poly):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _sizes_in(item)


def _substituted(value: Any, names: Mapping[Atom, Dim]) -> Any:
    if isinstance(value, tuple):
        return tuple(_substituted(item, names) for item in value)
    return dims.substitute(value, names) if isinstance(value, Poly) else value
