"""Puts the weights that a session's options supply in place of the model's own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

import numpy as np

from ortkiln.errors import ArtifactError, CompileError
from ortkiln.graph.source import SourceGraph, SourceNode, TensorData, ValueInfo
from ortkiln.provider.contexts import Claim
from ortkiln.provider.memory import find_home
from ortkiln.provider.supplied import SuppliedWeights
from ortkiln.variants.kernel_objects import calls_extern
from ortkiln.variants.partition import Partition, compile_partition
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import trace_whole

_UNREACHABLE = "the weight {!r} comes from add_initializer, and ONNX Runtime does not pass it on here"


def substitute(graph: SourceGraph, supplied: SuppliedWeights, settings: Settings) -> tuple[SourceGraph, dict[int, str]]:
    """The graph with the supplied weights, and by their ids the nodes that cannot have them, with the reason.

    A weight that cannot be read now becomes an input, which ONNX Runtime fills. It does so only in host memory.
    """
    names, on_gpu = supplied.among(_constant_names(graph)), find_home(settings) is not None
    if not names and not (on_gpu and supplied.among(graph.inputs)):
        return graph, {}
    values = supplied.read(names)
    graph = _with_values(graph, values)
    unread = names - values.keys()
    lost = unread | supplied.among(graph.inputs) if on_gpu else set()
    if not on_gpu:
        inputs = tuple(name for name in graph.constants if name in unread)
        graph = replace(_without_constants(graph, set(inputs)), inputs=graph.inputs + inputs)
    lost |= {name for name, tensor in graph.all_constants() if name in names and not _fits(values.get(name), tensor)}
    reasons = {}
    for node in graph.nodes:
        inner = (name for body in node.bodies for name in _constant_names(body))
        if found := lost.intersection([*node.reads(), *inner]):
            reasons[node.id] = _UNREACHABLE.format(min(found))
    return graph, reasons


def substitute_stored(claim: Claim, node: SourceNode, supplied: SuppliedWeights) -> Claim:
    """For a compiled model's partition. Its code rests on its weights, so it is compiled again if they change."""
    stored, settings = claim.partition.graph, claim.settings
    names = supplied.among(_constant_names(stored))
    values = supplied.read(names)
    replaced = [(name, tensor) for name, tensor in stored.all_constants() if name in names]
    lost = {name for name, tensor in replaced if not _fits(values.get(name), tensor)}
    if lost := lost | (supplied.among(node.inputs) if find_home(settings) else set()):
        raise ArtifactError(f"cannot load the compiled model: {_UNREACHABLE.format(min(lost))}; load its source")
    if all(_is_equal(values[name], tensor) for name, tensor in replaced):
        return claim
    return claim._replace(partition=_compile(_with_values(stored, values), settings), replace_code=None)


def _compile(graph: SourceGraph, settings: Settings) -> Partition:
    try:
        if obstacle := settings.backend.obstacle:
            raise CompileError(obstacle)
        return compile_partition(graph, trace_whole(graph, settings), settings)
    except CompileError as error:
        problem = f"add_initializer changes a compiled model's weights, and it cannot be compiled again: {error}"
        if not settings.allow_fallback or any(map(calls_extern, graph.nodes)):
            raise ArtifactError(problem) from error
        settings.warn(f"ortkiln leaves a partition to the CPU provider, because {problem}")
        return Partition(graph, ())


def _constant_names(graph: SourceGraph) -> Iterator[str]:
    """With those of its bodies: a supplied weight replaces every one of its name."""
    return (name for name, _ in graph.all_constants())


def _fits(value: TensorData | None, original: TensorData) -> bool:
    """The CPU provider takes another shape, and fails on another type."""
    return value is not None and value.type == original.type


def _is_equal(value: TensorData, original: TensorData) -> bool:
    def bits(tensor: TensorData) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
        return tensor.array.reshape(-1).view(np.uint8)

    return value is original or (value.shape == original.shape and np.array_equal(bits(value), bits(original)))


def _with_values(graph: SourceGraph, values: Mapping[str, TensorData]) -> SourceGraph:
    """Sessions that share the model's own weights keep no copy of them."""
    changed = {
        name: values[name]
        for name, original in graph.constants.items()
        if _fits(values.get(name), original) and not _is_equal(values[name], original)
    }
    return replace(
        graph,
        nodes=tuple(node.map_bodies(lambda body: _with_values(body, values)) for node in graph.nodes),
        values={**graph.values, **{name: ValueInfo(value.type, value.shape) for name, value in changed.items()}},
        constants={**graph.constants, **changed},
    )


def _without_constants(graph: SourceGraph, names: Set[str]) -> SourceGraph:
    def strip(node: SourceNode) -> SourceNode:
        return node.map_bodies(lambda body: _without_constants(body, names & set(node.implicit_inputs)))

    constants = {name: tensor for name, tensor in graph.constants.items() if name not in names}
    return replace(graph, nodes=tuple(map(strip, graph.nodes)), constants=constants)
