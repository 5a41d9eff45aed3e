"""A group of nodes with its compiled programs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from ortkiln.dim_specs import DimSpec, format_dim_specs
from ortkiln.errors import CompileError
from ortkiln.graph.source import SourceGraph
from ortkiln.operators.tracer import Trace
from ortkiln.plans import PartitionReport
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import Variant, build_variant, trace_whole


@dataclass(frozen=True)
class Partition:
    graph: SourceGraph
    variants: tuple[Variant, ...]  # the first that fits a run serves it; the last, if any, is the generic one
    compile_seconds: float = 0
    obstacle: str = "it has no code"  # why the CPU provider runs it, if it has no variants

    @property
    def report(self) -> PartitionReport:
        return PartitionReport(
            nodes=tuple(node.label for node in self.graph.nodes),
            op_types=tuple(node.op_type for node in self.graph.nodes),
            fusions=self.variants[-1].fusions if self.variants else (),
            compile_seconds=self.compile_seconds,
            cached=all(variant.compiled.cached for variant in self.variants),
            variants=len(self.variants),
        )


def size_names(graph: SourceGraph) -> set[str]:
    """The names of the inputs' dynamic axes."""
    return {size for name in graph.inputs for size in graph.values[name].shape or () if isinstance(size, str)}


def compile_partition(source: SourceGraph, traced: Trace, settings: Settings) -> Partition:
    start = time.perf_counter()
    generic = build_variant(source, traced, settings)
    return Partition(source, (*_specialize(source, settings), generic), time.perf_counter() - start)


def _specialize(source: SourceGraph, settings: Settings) -> Iterator[Variant]:
    names, done = size_names(source), list[DimSpec]([{}])
    for whole in settings.options.dim_specs:
        spec = {name: sizes for name, sizes in whole.items() if name in names}
        if spec in done or any(sizes.is_empty for sizes in spec.values()):
            continue
        done.append(spec)
        try:
            yield build_variant(source, trace_whole(source, settings, spec=spec), settings, spec)
        except CompileError as error:
            settings.warn(f"ortkiln could not compile the variant {format_dim_specs((spec,))!r}: {error}")
