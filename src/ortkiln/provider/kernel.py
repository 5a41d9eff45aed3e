"""Runs a partition as one of ONNX Runtime's fused nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ortkiln.errors import CompileError
from ortkiln.graph.source import Array
from ortkiln.planner.plan import Partition, Settings
from ortkiln.planner.runner import Runner
from ortkiln.provider.api import Pointer, check, shim
from ortkiln.provider.tensors import view, view_array


class Kernel:
    """Binds a partition to the inputs and outputs of its fused node, by name, as their order differs."""

    def __init__(self, partition: Partition, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        graph = partition.graph
        input_slots = {name: slot for slot, name in enumerate(inputs)}
        output_slots = {name: slot for slot, name in enumerate(outputs)}
        if unmatched := (set(graph.inputs) - set(inputs)) | (set(outputs) - set(graph.outputs)):
            raise CompileError(f"a partition and its fused node disagree about {sorted(unmatched)}")

        self.partition = partition
        self.input_slots = [input_slots[name] for name in graph.inputs]
        self._output_slots = [output_slots.get(name) for name in graph.outputs]
        self._runner = Runner(partition, settings)

    def compute(self, call: Pointer) -> None:
        """Runs the partition on a KilnCall."""

        def allocate(index: int, shape: tuple[int, ...]) -> Array:
            slot = self._output_slots[index]
            if slot is None:
                return self._scratch(index, shape)
            check(shim.kiln_allocate_output(call, slot, shape, len(shape)))
            tensor = call.result
            return view_array(tensor, shape, tensor.data)

        inputs = call.inputs
        self._runner.run([view(inputs[i]) for i in range(len(self.input_slots))], allocate)

    def _scratch(self, index: int, shape: tuple[int, ...]) -> Array:
        """Room for an output that nothing reads, and that the fused node therefore lacks."""
        graph = self.partition.graph
        type = graph.values[graph.outputs[index]].type
        assert type is not None
        return np.empty(type.stored_shape(shape), type.storage)
