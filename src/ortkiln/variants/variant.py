"""One compiled program for a partition, with the conditions under which it may run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from ortkiln.backends.interface import Compiled, Program
from ortkiln.dim_specs import DimSpec
from ortkiln.errors import CompileError
from ortkiln.fusions import fuse
from ortkiln.garbage import collection_paused
from ortkiln.graph import ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.indexing import is_update, underlying
from ortkiln.graph.source import DeclaredShape, SourceGraph
from ortkiln.operators.tracer import Trace, trace
from ortkiln.steps.guard import Guard
from ortkiln.variants.settings import Settings


@dataclass(frozen=True)
class Variant:
    guard: Guard
    compiled: Compiled
    fusions: tuple[str, ...]


class Draft(NamedTuple):
    """A general variant that no run has needed yet, as the shapes of each have failed its checks."""

    traced: Trace
    guard: Guard


def trace_whole(
    source: SourceGraph,
    settings: Settings,
    input_shapes: Mapping[str, DeclaredShape] | None = None,
    *,
    optimistic: bool = True,
    spec: DimSpec | None = None,
    example: Mapping[str, tuple[int, ...]] | None = None,
) -> Trace:
    """Traces a partition that has been claimed already, so that a declined node is an error."""
    traced = trace(source, input_shapes, optimistic=optimistic, limits=settings.backend, ranges=spec, example=example)
    for node in source.nodes:
        if node.id in traced.declined:
            raise CompileError(f"{node.op_type} node {node.label!r}: {traced.declined[node.id]}")
    return traced


def build_variant(source: SourceGraph, traced: Trace, settings: Settings, spec: DimSpec | None = None) -> Variant:
    g, guard = traced.graph, draft_guard(source, traced, settings, spec)
    g.main.nodes = [node for node in g.main.nodes if not _is_early_check(g, node)]
    shapes = tuple(traced.shapes[name] for name in source.outputs)
    try:
        with settings.wait.compiling(len(source.nodes)) if settings.wait else nullcontext():
            with collection_paused():
                fusions = fuse(g, rotary=settings.backend.fuses_rotary)
            compiled = settings.backend.build(Program(g, shapes, guard, settings.timeline))
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"ortkiln has a bug: {error!r}") from error
    return Variant(guard, compiled, fusions)


def draft_guard(source: SourceGraph, traced: Trace, settings: Settings, spec: DimSpec | None = None) -> Guard:
    """The guard that the trace's program will have."""
    g = traced.graph
    early = {node: None for node in g.main.nodes if _is_early_check(g, node)}
    late = (node.get(ops.SizeCheck) for node in g.main.walk() if node.op is ops.CHECK and node not in early)
    # An output cannot change its shape once it is allocated. If the program finds an assumption wrong, another will
    # run, with other shapes. So may the CPU provider, if a size from data is not the one that the rules put for it.
    may_be_wrong = any(g.failures[check.failure].assumed for check in late)
    replaces_size = any(g.is_early(a) != g.is_early(b) for a, b in g.equalities)
    in_place = {
        position: traced.shapes[name]
        for position, name in enumerate(source.outputs)
        if settings.options.enable_inplace_outputs and not may_be_wrong and g.is_early(*traced.shapes[name])
        if not replaces_size or is_update(underlying(g.main.results[position]))
    }
    return Guard(
        symbols=g.input_symbols,
        input_shapes=[traced.shapes[name] for name in source.inputs],
        ranges={
            (position, axis): spec[size]
            for position, name in enumerate(source.inputs)
            for axis, size in enumerate(source.values[name].shape or ())
            if spec and isinstance(size, str) and size in spec
        },
        checks=[node.get(ops.SizeCheck) for node in early],
        failures=g.failures,
        may_be_wrong=may_be_wrong,
        in_place=in_place,
    )


def _is_early_check(g: Graph, node: Tensor) -> bool:
    """Whether it is one that can be made before the program starts."""
    return node.op is ops.CHECK and g.is_early(node.get(ops.SizeCheck).condition)
