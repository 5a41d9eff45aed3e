"""Finds the first node at which we depart from the CPU provider.

Making every intermediate an output would stop fusion, and hide the faults of fused kernels. So we bisect over
prefixes of the graph, which expose only the values that cross the cut. Then we confirm the node in isolation, on the
CPU provider's values, adding the nodes before it until the fault shows.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import onnx

from ortkiln.agreement.comparison import Comparison
from ortkiln.agreement.submodels import Submodel, ancestors, computed_values, extract, reads, untyped
from ortkiln.agreement.trials import Trials
from ortkiln.models.input_files import write_archive


@dataclass(frozen=True)
class Divergence:
    """The first node with which the model goes wrong."""

    node: str
    op_type: str
    problem: str
    context: tuple[str, ...]  # other nodes that the reproducer needs; none if the node is wrong on its own
    _reproducer: Submodel = field(repr=False, compare=False)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self._reproducer.proto, folder / "model.onnx")
        write_archive(folder / "inputs.npz", self._reproducer.feeds)


def find_divergence(whole: Submodel, trials: Trials) -> Divergence | None:
    """None if the fault does not show again."""
    graph = whole.proto.graph
    outputs = [value.name for value in graph.output]
    computed = computed_values(whole)
    # Nodes on constants alone are no candidates: ONNX Runtime folds them, or they belong to their readers.
    steps = [node for node in ancestors(graph.node, outputs) if computed.intersection(node.output)]

    def exposed(count: int) -> list[str]:
        live = set(outputs).union(*map(reads, steps[count:]))
        return [name for node in steps[:count] for name in node.output if name in live]

    def prefix(count: int) -> Submodel:
        names = exposed(count)
        return extract(whole.proto, ancestors(graph.node, names), graph.input, untyped(names), whole.feeds)

    good, bad = 0, len(steps)
    mismatch = None
    while bad - good > 1:
        trials.engines.progress(f"Searching {bad - good} nodes for the first that diverges")
        middle = (good + bad) // 2
        if found := trials.mismatch(prefix(middle)):
            bad, mismatch = middle, found
        else:
            good = middle
    if not steps or not (mismatch := mismatch or trials.mismatch(prefix(bad))):
        return None

    culprit = steps[bad - 1]
    reproducer, mismatch = _isolate(whole, culprit, trials) or (prefix(bad), mismatch)
    kept = (node for node in reproducer.proto.graph.node if computed.intersection(node.output))
    context = tuple(_label(node) for node in kept if node.output != culprit.output)
    problem = f"{mismatch.name!r}: {mismatch.problem}" if mismatch.name else str(mismatch.problem)
    return Divergence(_label(culprit), culprit.op_type, problem, context, trials.workspace.detach(reproducer))


def _isolate(whole: Submodel, culprit: onnx.NodeProto, trials: Trials) -> tuple[Submodel, Comparison] | None:
    """The culprit with the nearest 0, 1, 3, 7... of its ancestors, as soon as that shows a fault."""
    graph = whole.proto.graph
    computed = computed_values(whole)
    outputs = [name for name in culprit.output if name]
    lineage = [node for node in ancestors(graph.node, outputs) if computed.intersection(node.output)]
    for power in range((len(lineage) - 1).bit_length() + 1):
        window = lineage[-(2**power) :]
        trials.engines.progress(f"Confirming the fault on {len(window)} of {len(lineage)} nodes")
        made = {name for node in window for name in node.output}
        inputs, values = trials.as_inputs(whole, set().union(*map(reads, window)) & computed - made - set(whole.feeds))
        nodes = ancestors(graph.node, outputs, known=values)
        part = extract(whole.proto, nodes, [*graph.input, *inputs], untyped(outputs), whole.feeds | values)
        if mismatch := trials.mismatch(part):
            return part, mismatch
    return None


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(name for name in node.output if name)
