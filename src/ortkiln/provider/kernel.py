"""Runs a partition as one of ONNX Runtime's fused nodes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ortkiln.errors import BackendUnavailable, CompileError, InputError
from ortkiln.graph.source import Array
from ortkiln.provider.api import Pointer, check, ffi, shim
from ortkiln.provider.memory import find_home
from ortkiln.provider.tensors import GpuAccess, element_type, view, view_array
from ortkiln.runtime.runner import Runner, Shortcut
from ortkiln.variants.partition import Partition
from ortkiln.variants.settings import Settings

_REMEMBERED_ROUTES = 256


class Ports(NamedTuple):
    """Names in ONNX Runtime's graph. Those of a compiled model may have changed since it was made."""

    inputs: Sequence[str]
    outputs: Sequence[str]


def fusion_options(settings: Settings) -> Pointer:
    """A GPU's back end uploads the constants itself. As inputs of a fused node, ONNX Runtime would upload them too."""
    on_gpu = find_home(settings.driver, settings.options.device_id) is not None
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
        self.input_slots = [input_slots[name] for name in ports.inputs]
        self._output_slots = [output_slots.get(name) for name in ports.outputs]
        # A session that writes a compiled model is seldom run, and may be unable to.
        self._runner = None if settings.exports else Runner(partition, settings)
        self.home = find_home(settings.driver, settings.options.device_id)
        self._routes: dict[bytes, tuple[Shortcut | None, Pointer]] = {}  # by the inputs' shapes
        self._span_numbers = 2 * (len(ports.inputs) + len(ports.outputs))

    def adopt(self, partition: Partition) -> None:
        """Takes the programs for a partition that was claimed without any."""
        self.partition, self._runner = partition, Runner(partition, self.settings)

    def compute(self, call: Pointer) -> None:
        """Runs the partition on a KilnCall."""
        shapes = ffi.buffer(call.shapes, call.shapes_size)[:]
        shortcut, outputs = self._routes.get(shapes) or self._find_route(call, shapes)
        if shortcut:
            spans = ffi.new("uint64_t[]", self._span_numbers)
            check(shim.kiln_locate(call, outputs, len(self._output_slots), spans))
            shortcut.run(ffi.buffer(spans)[:])
        else:
            self._run_on_arrays(call)

    def _find_route(self, call: Pointer, shapes: bytes) -> tuple[Shortcut | None, Pointer]:
        """The shortcut for these shapes, if there is one, and its outputs as `kiln_locate` takes them."""
        self._check_types(call)
        shortcut, outputs = None, []
        if not self.home and None not in self._output_slots:
            numbers = iter(memoryview(shapes).cast("q").tolist())
            shortcut = (self._runner or self._load()).find_shortcut(tuple([tuple(islice(numbers, n)) for n in numbers]))
        for position, shape in shortcut.call.outputs if shortcut else ():
            outputs += [self._output_slots[position], len(shape), *shape]
        if len(self._routes) >= _REMEMBERED_ROUTES:
            self._routes.clear()
        route = self._routes[shapes] = shortcut, ffi.new("int64_t[]", outputs)
        return route

    def _check_types(self, call: Pointer) -> None:
        """ONNX Runtime checks the type of a feed, but not that of a weight from `add_initializer`."""
        graph = self.partition.graph
        for position, name in enumerate(graph.inputs):
            declared, given = graph.values[name].type, element_type(call.inputs[position].type)
            if declared and given != declared:
                raise InputError(f"{self.ports.inputs[position]!r} is not of the model's type, {declared.name.lower()}")

    def _run_on_arrays(self, call: Pointer) -> None:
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

        runner.run([read(inputs[i]) for i in range(len(self.input_slots))], allocate)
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
