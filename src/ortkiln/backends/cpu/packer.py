"""Compiles the constant expressions that pack weights, so that a compiled model loads without NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ortkiln.backends.cpu.module import CpuModule
from ortkiln.backends.interface import Program, StoredProgram
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import Tensor
from ortkiln.graph.evaluate import in_order
from ortkiln.graph.source import Array
from ortkiln.options import Options
from ortkiln.steps.guard import Guard
from ortkiln.targets import Target


class Packer(NamedTuple):
    """A program of the executor whose outputs are the weights. It takes and gives bytes, with shapes of rank 0."""

    code: StoredProgram
    inputs: Sequence[Array]


def compile_packer(weights: Sequence[Tensor], target: Target, options: Options, warn: Callable[[str], None]) -> Packer:
    g, made, inputs = Graph(), dict[Tensor, Tensor](), list[Array]()
    for node in in_order(weights):
        if node.content is None:
            made[node] = g.node(node.op, [made[arg] for arg in node.args], node.shape, node.dtype, node.attrs)
        elif node.size in (0, 1):
            made[node] = g.constant(node.content)
        else:
            made[node] = g.input(node.shape, node.dtype)
            inputs.append(node.content)
    g.main.results = [made[weight] for weight in weights]
    shapes = ((),) * len(weights)
    guard = Guard((), [()] * len(inputs), {}, (), g.failures, may_be_wrong=False, in_place=dict(enumerate(shapes)))
    exact = replace(options, precision="exact", winograd=False, save_intermediates=False, enable_ep_context_cache=False)
    code, _ = CpuModule(Program(g, shapes, guard), target, exact).compile(warn, for_executor=True)
    return Packer(code, inputs)
