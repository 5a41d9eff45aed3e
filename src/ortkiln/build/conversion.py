"""Turns an ONNX test case into what `iree-run-module` takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnxruntime as ort

from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.cpu.module import CpuModule
from ortkiln.backends.cpu.standalone import Standalone, storage_name, type_name
from ortkiln.backends.interface import Program
from ortkiln.backends.iree.compiler import run_compiler
from ortkiln.backends.iree.intermediates import write_parameters
from ortkiln.build import cases
from ortkiln.engines.engines import DEFAULT_BACKEND, Engines
from ortkiln.engines.runner import FATAL, one_line
from ortkiln.errors import InputError, ModelError
from ortkiln.fusions import fuse
from ortkiln.graph.source import Array, ElementType, SourceGraph, TensorData
from ortkiln.models.model import Model, load_model
from ortkiln.operators.tracer import Trace, trace
from ortkiln.options import Options, parse_options
from ortkiln.provider.request import Request
from ortkiln.steps.guard import Guard
from ortkiln.targets import find_target

_Tensors: TypeAlias = Mapping[str, TensorData]

_BFLOAT16_RTOL = 2**-6  # two units in the last place, as in ONNX's test runner


def convert(output: Path, case: Path, engines: Engines) -> None:
    """The files of the first data set have plain names, and those of any other start with that set's name."""
    model, options = load_model(case / "model.onnx"), parse_options(engines.options)
    sets, tolerances, graphs = cases.data_sets(case), cases.tolerances(case), _read_graphs(model, engines)
    graphs = [_without_optional_inputs(graph, model) for graph in graphs]
    programs: dict[object, list[str]] = {}  # the flags of each, which data sets share where they can
    output.mkdir()
    for number, data_set in enumerate(sets):
        prefix = f"{data_set.name}." if number else ""
        inputs = {name: _stored(name, x) for name, x in cases.read_inputs(model.proto.graph, data_set).items()}
        outputs = {name: _stored(name, y) for name, y in cases.read_outputs(model.proto.graph, data_set).items()}
        graph, traced = _trace(graphs, inputs)
        key = tuple((name, x.shape, name in graph.inputs or x.array.tobytes()) for name, x in inputs.items())
        if key not in programs:
            programs[key] = _write_program(
                output, prefix, _standalone(graph, traced, options, engines.threads), options
            )
        flags = [*programs[key], *_tolerance_flags(*tolerances, outputs)]
        for name in graph.inputs:  # in the program's order, which need not be that of the files
            file, element = (
                output / f"{prefix}input_{[*inputs].index(name)}.bin",
                storage_name(inputs[name].array.dtype),
            )
            flags.append(f"--input={_write(file, inputs[name], element)}")
        for position, name in enumerate(graph.outputs):
            file, element = output / f"{prefix}output_{position}.bin", type_name(outputs[name].type)
            flags.append(f"--expected_output={_write(file, outputs[name], element)}")
        (output / f"{prefix}run.flags").write_text("".join(f"{flag}\n" for flag in flags), newline="\n")


def _read_graphs(model: Model, engines: Engines) -> list[SourceGraph]:
    """The graph as ONNX Runtime offers it to a provider: once, and again whenever it has inlined functions."""
    settings, _ = engines.settings_for(DEFAULT_BACKEND, (), FATAL)
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # or it may fold the case away
    with Request(only_graphs=True).attach(settings) as report:
        try:
            ort.InferenceSession(model.source, settings, enable_fallback=0)
        except Exception as error:  # It may lack a kernel that we have. Its exceptions share no base.
            if not report.graphs:
                raise ModelError(f"cannot load {model}: {one_line(error)}") from error
    if not report.graphs:
        raise ModelError("the model computes nothing")
    return report.graphs


def _without_optional_inputs(graph: SourceGraph, model: Model) -> SourceGraph:
    if not any(tensor.name in graph.inputs for tensor in model.proto.graph.initializer):
        return graph
    defaults = (tensor for tensor in model.with_weights().graph.initializer if tensor.name in graph.inputs)
    return _fix(graph, {t.name: _stored(t.name, onnx.numpy_helper.to_array(t)) for t in defaults})


def _fix(graph: SourceGraph, values: _Tensors) -> SourceGraph:
    inputs = tuple(name for name in graph.inputs if name not in values)
    return replace(graph, inputs=inputs, constants={**graph.constants, **values})


def _trace(graphs: Sequence[SourceGraph], inputs: _Tensors) -> tuple[SourceGraph, Trace]:
    """For the case's own shapes and with every check left in, since no session will make any before the run.

    Test cases pass axes and the like as inputs. Where a rule needs those constant, they join the program.
    """
    for name, given in inputs.items():
        if name in graphs[0].inputs and (wanted := graphs[0].values[name].type) not in (None, given.type):
            raise InputError(f"the input {name!r} is {given.type.name}, and the model needs {wanted and wanted.name}")
    settings = {name: x for name, x in list(inputs.items())[1:] if len(x.shape) <= 1}
    integers = {name: x for name, x in settings.items() if x.type == ElementType.INT64}
    shapes, reason = {name: x.shape for name, x in inputs.items()}, ""
    for fixed in ({}, integers, settings):
        for graph in (_fix(graph, fixed) for graph in reversed(graphs)):
            traced = trace(graph, shapes, optimistic=False)
            if not traced.declined:
                return graph, traced
            node = next(node for node in graph.nodes if node.id in traced.declined)
            reason = f"{node.op_type} node {node.label!r}: {traced.declined[node.id]}"
    raise ModelError(f"the whole model must run on ortkiln, which declines the {reason}")


def _standalone(graph: SourceGraph, traced: Trace, options: Options, threads: int) -> Standalone:
    g, target = traced.graph, find_target(options.target_cpu)
    types = [element for name in graph.outputs if (element := graph.values[name].type)]
    if len(g.main.results) < len(graph.outputs):
        raise ModelError("one of the model's outputs is a constant")
    shapes = tuple(traced.shapes[name] for name in graph.outputs)
    in_place = {position: shape for position, shape in enumerate(shapes) if g.is_early(*shape)}
    guard = Guard(g.input_symbols, [traced.shapes[name] for name in graph.inputs], {}, (), g.failures, False, in_place)
    fuse(g, rotary=CpuBackend.fuses_rotary)
    return CpuModule(Program(g, shapes, guard), target, options).standalone(threads, types)


def _write_program(folder: Path, prefix: str, program: Standalone, options: Options) -> list[str]:
    module, weights = f"{prefix}module.vmfb", f"{prefix}weights.irpa"
    (folder / module).write_bytes(run_compiler(program.text, program.flags, options))
    write_parameters(program.weights, folder / weights)
    return program.run_flags(module, weights)


def _stored(name: str, array: Array) -> TensorData:
    tensor = onnx.numpy_helper.from_array(array)
    if tensor.data_type not in set(ElementType) or array.dtype.kind in "OUSc":
        raise ModelError(f"{name!r} has the type {onnx.TensorProto.DataType.Name(tensor.data_type)}: not supported")
    element = ElementType(tensor.data_type)
    stored = np.frombuffer(tensor.raw_data, element.storage).reshape(element.stored_shape(array.shape))
    return TensorData(element, array.shape, stored)


def _write(file: Path, tensor: TensorData, element: str) -> str:
    """Returns how a flag names the tensor."""
    tensor.array.tofile(file)
    return f"{'x'.join([*map(str, tensor.array.shape), element])}=@{file.name}"


def _tolerance_flags(rtol: float, atol: float, outputs: _Tensors) -> list[str]:
    if any(output.type == ElementType.BFLOAT16 for output in outputs.values()):
        rtol = max(rtol, _BFLOAT16_RTOL)
    return [f"--expected_rtol={rtol}", *(f"--expected_{t}_threshold={atol}" for t in ("bf16", "f16", "f32", "f64"))]
