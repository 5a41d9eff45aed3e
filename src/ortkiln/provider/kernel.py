"""Runs a partition as one of ONNX Runtime's fused nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ortkiln.backends.interface import NativeExecutable, RunFailure
from ortkiln.errors import BackendUnavailable, CompileError, InputError
from ortkiln.graph.source import Array
from ortkiln.native import Pointer, ffi, shim
from ortkiln.provider.api import check
from ortkiln.provider.memory import find_home
from ortkiln.provider.tensors import GpuAccess, element_type, type_number, view, view_array
from ortkiln.runtime.loaded import Run
from ortkiln.runtime.runner import Runner
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings


class Ports(NamedTuple):
    """Names in ONNX Runtime's graph. Those of a compiled model may have changed since it was made."""

    inputs: Sequence[str]
    outputs: Sequence[str]


def fusion_options(settings: Settings) -> Pointer:
    """A GPU's back end uploads the constants itself. As inputs of a fused node, ONNX Runtime would upload them too."""
    on_gpu = find_home(settings) is not None
    options = ffi.new("OrtNodeFusionOptions*")
    options.ort_version_supported, options.drop_constant_initializers = shim.ORT_API_VERSION, on_gpu
    return options


class PartitionKernel:
    """Binds a partition's `ports` to those of its fused node, by name, as their order differs."""

    def __init__(self, partition: Partition, settings: Settings, ports: Ports, fused: Ports) -> None:
        input_slots = {name: slot for slot, name in enumerate(fused.inputs)}
        output_slots = {name: slot for slot, name in enumerate(fused.outputs)}
        if unmatched := (set(ports.inputs) - set(fused.inputs)) | (set(fused.outputs) - set(ports.outputs)):
            raise CompileError(f"a partition and its fused node disagree about {sorted(unmatched)}")

        self.partition, self.settings, self.ports = partition, settings, ports
        self._input_slots = [input_slots[name] for name in ports.inputs]
        self._output_slots = [output_slots.get(name) for name in ports.outputs]
        # A session that writes a compiled model is seldom run, and may be unable to.
        self._runner = None if settings.exports else Runner(partition, settings)
        self.home = find_home(settings)
        self._node: Pointer = None
        self._installed: set[NativeExecutable] = set()

    def create_node(self, provider: int) -> Pointer:
        """What ONNX Runtime calls. It comes to `compute` only with a run that none of its programs can finish."""
        graph, settings = self.partition.graph, self.settings
        types = (type_number(graph.values[name].type) for name in graph.inputs)
        outputs = [(-1 if slot is None else slot, 0) for slot in self._output_slots]
        ports = [*zip(self._input_slots, types, strict=True), *outputs]
        traits = {"threads": settings.threads, "on_gpu": bool(self.home), "is_profiled": settings.timeline is not None}
        counts = len(self._input_slots), len(outputs)
        if not (node := shim.kiln_create_node(provider, ports, *counts, ffi.new("KilnNodeTraits*", traits))):
            raise MemoryError
        self._node = node
        self._install()
        return node

    def adopt(self, partition: Partition) -> None:
        """Takes the programs for a partition that was claimed without any."""
        self.partition, self._runner = partition, Runner(partition, self.settings)
        self._install()

    def compute(self, call: Pointer) -> None:
        """Runs the partition on a KilnCall."""
        self._check_types(call)
        try:
            self._run(call)
        finally:
            self._install()

    def close(self) -> None:
        if self._runner:
            self._runner.close()

    def _install(self) -> None:
        """Only a run adds what was compiled in the background, as ONNX Runtime may free the node at any other time.

        Should two threads add one program, it is merely tried twice by runs that it does not fit.
        """
        for program in self._runner.native_programs if self._runner else ():
            if program not in self._installed:
                self._installed.add(program)
                shim.kiln_add_variant(self._node, program.handle)

    def _check_types(self, call: Pointer) -> None:
        """ONNX Runtime checks the type of a feed, but not that of a weight from `add_initializer`."""
        graph = self.partition.graph
        for position, name in enumerate(graph.inputs):
            declared, given = graph.values[name].type, element_type(call.inputs[position].type)
            if declared and given != declared:
                raise InputError(f"{self.ports.inputs[position]!r} is not of the model's type, {declared.name.lower()}")

    def _run(self, call: Pointer) -> None:
        inputs, runner = call.inputs, self._runner or self._load()
        access = self.home and GpuAccess(self.home)
        read, write = (access.read, access.write) if access else (view, view_array)

        def allocate(index: int, shape: tuple[int, ...]) -> Array:
            slot = self._output_slots[index]
            if slot is None:
                return self._scratch(index, shape)
            check(shim.kiln_allocate_output(call, slot, shape, len(shape)))
            tensor = call.result
            return write(tensor, shape, tensor.data)

        runner.run(Run([read(inputs[i]) for i in range(len(self._input_slots))], allocate, partial(_execute, call)))
        if access:
            access.finish()

    def _load(self) -> Runner:
        if obstacle := self.settings.backend.obstacle:
            raise BackendUnavailable(f"this session has compiled the model for another machine: {obstacle}")
        self._runner = Runner(self.partition, self.settings)
        return self._runner

    def _scratch(self, index: int, shape: tuple[int, ...]) -> Array:
        """Room for an output that nothing reads, and that the fused node therefore lacks."""
        graph = self.partition.graph
        type = graph.values[graph.outputs[index]].type
        assert type is not None
        return np.empty(type.stored_shape(shape), type.storage)


def _execute(call: Pointer, program: NativeExecutable) -> None:
    outcome, failure = ffi.new("int*"), ffi.new("int64_t*")
    check(shim.kiln_execute(call, program.handle, outcome, failure))
    if outcome[0] == shim.KILN_NO_MEMORY:
        raise InputError("there is not enough memory for a run with these inputs")
    if outcome[0] != shim.KILN_DONE and failure[0] >= 0:
        raise RunFailure(failure[0])
    if outcome[0] != shim.KILN_DONE:
        raise InputError("the sizes that follow from these inputs are too large")
