"""Tells where the nodes of a session run, for any provider."""

from __future__ import annotations

from typing import Any

import onnxruntime as ort

from ortkiln.engines.names import CPU
from ortkiln.models.model import Model
from ortkiln.models.size_nodes import split_size_nodes
from ortkiln.plans import Decline, PartitionReport, Plan

RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
_LISTED_NODES = 5


def read_placement(session: ort.InferenceSession, backend: str) -> Plan:
    """For a session with `RECORD_PLACEMENT`. ONNX Runtime gives no reasons, and the nodes form one partition."""
    taken, declined = [], []
    for group in session.get_provider_graph_assignment_info():
        for node in group.get_nodes():
            if backend == CPU or group.ep_name != "CPUExecutionProvider":
                taken.append((_label(node), node.op_type))
            else:
                declined.append(Decline(_label(node), node.op_type, f"{backend} does not take it"))
    names, op_types = tuple(name for name, _ in taken), tuple(op_type for _, op_type in taken)
    return Plan([PartitionReport(names, op_types, (), 0.0, cached=False)] if taken else [], declined)


def stranded_nodes(plan: Plan, model: Model) -> list[Decline]:
    """The declined nodes, less those that a provider of GPU kernels leaves on the CPU on purpose: sizes are there."""
    size_nodes, others = split_size_nodes(model.proto)
    operators, named_others = {node.op_type for node in size_nodes}, {node.name for node in others}
    # A node without a name, or one that an optimization made, is known only by its operator.
    return [each for each in plan.declined if each.op_type not in operators or each.node in named_others]


def _label(node: Any) -> str:
    try:
        return str(node.name or node.op_type)
    except UnicodeDecodeError as error:
        return error.object.decode(errors="surrogateescape")


def describe_declined(plan: Plan) -> str:
    listed = [f"{decline.op_type} {decline.node!r} ({decline.reason})" for decline in plan.declined[:_LISTED_NODES]]
    rest = len(plan.declined) - len(listed)
    return ", ".join(listed) + (f" and {rest} more nodes, which `ortkiln explain` lists" if rest else "")
