"""One compiled program for a partition, with the conditions under which it may run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ortkiln.backends.interface import Compiled, Program
from ortkiln.dim_specs import DimSpec
from ortkiln.errors import CompileError
from ortkiln.fusions import fuse
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Check
from ortkiln.graph.source import DeclaredShape, SourceGraph
from ortkiln.operators.tracer import Trace, trace
from ortkiln.planner.contract import Contract
from ortkiln.planner.settings import Settings


@dataclass(frozen=True)
class Variant:
    contract: Contract
    compiled: Compiled
    fusions: tuple[str, ...]


def trace_whole(
    source: SourceGraph,
    settings: Settings,
    input_shapes: Mapping[str, DeclaredShape] | None = None,
    *,
    optimistic: bool = True,
    spec: DimSpec | None = None,
) -> Trace:
    """Traces a partition that has been claimed already, so that a declined node is an error."""
    traced = trace(source, input_shapes, optimistic=optimistic, limits=settings.backend, ranges=spec)
    for node in source.nodes:
        if node.id in traced.declined:
            raise CompileError(f"{node.op_type} node {node.label!r}: {traced.declined[node.id]}")
    return traced


def build_variant(source: SourceGraph, traced: Trace, settings: Settings, spec: DimSpec | None = None) -> Variant:
    g = traced.graph
    checks = _take_early_checks(g)
    # If the program can find an assumption wrong, another will run, and its outputs may have other shapes.
    may_be_wrong = any(node.op == "check" and g.failures[node.attrs["check"].failure].assumed for node in g.main.walk())
    shapes = tuple(traced.shapes[name] for name in source.outputs)
    may_write = settings.options.enable_inplace_outputs and not may_be_wrong
    in_place = tuple(may_write and g.is_early(*shape) for shape in shapes)
    try:
        fusions = fuse(g, rotary=settings.backend.fuses_rotary)
        compiled = settings.backend.build(Program(g, shapes, in_place, settings.timeline))
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"ortkiln has a bug: {error!r}") from error
    contract = Contract(
        symbols=g.input_symbols,
        input_shapes=[traced.shapes[name] for name in source.inputs],
        ranges={
            (position, axis): spec[size]
            for position, name in enumerate(source.inputs)
            for axis, size in enumerate(source.values[name].shape or ())
            if spec and isinstance(size, str) and size in spec
        },
        checks=checks,
        failures=g.failures,
        may_be_wrong=may_be_wrong,
        in_place={position: shape for position, shape in enumerate(shapes) if in_place[position]},
    )
    return Variant(contract, compiled, fusions)


def _take_early_checks(g: Graph) -> list[Check]:
    """Removes the checks that can be made before the program starts."""
    early = {node: None for node in g.main.nodes if node.op == "check" and g.is_early(node.attrs["check"].condition)}
    g.main.nodes = [node for node in g.main.nodes if node not in early]
    return [node.attrs["check"] for node in early]
