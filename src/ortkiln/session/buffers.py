"""Buffers that are allocated and bound once, for runs of one shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ortkiln.engines.capture import device_work
from ortkiln.engines.names import CPU
from ortkiln.engines.runner import SessionRunner, one_line
from ortkiln.errors import InputError
from ortkiln.graph.source import Array, ElementType
from ortkiln.models.values import Values
from ortkiln.session.specs import TensorSpec, element_type, fixed_shape

_ALIGNMENT = 64  # as of ONNX Runtime's own host memory


class Prepared:
    """Fill `inputs[name][...]`, call `run()`, and read `outputs`. One thread at a time may use it."""

    __slots__ = ("_inputs", "_outputs", "_run")

    def __init__(self, buffers: Buffers, run: Callable[[], object]) -> None:
        # Replacing an array would leave the bound one in use, so the mappings are read-only.
        self._inputs, self._outputs = MappingProxyType(buffers.inputs), MappingProxyType(buffers.outputs)
        self._run = run

    @property
    def inputs(self) -> Mapping[str, Array]:
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, Array]:
        """The same arrays after every run, so copy what must last."""
        return self._outputs

    def run(self) -> Mapping[str, Array]:
        """Returns `outputs`."""
        try:
            self._run()
        except Exception as error:  # ONNX Runtime's exceptions share no base.
            raise InputError(one_line(error)) from error
        return self._outputs


class Buffers(NamedTuple):
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    types: dict[str, ElementType]


def allocate(
    runner: SessionRunner, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], first: Values
) -> Buffers:
    """Inputs get the shapes and contents of `first`, or else their declared shapes and zeros."""
    for spec in (*inputs, *outputs):
        if spec.dtype is None or spec.dtype.hasobject or element_type(spec).per_byte > 1:
            raise InputError(f"cannot prepare {spec}: buffers hold only numbers of a byte or more; use run()")
    arrays = {}
    for spec in inputs:
        if (shape := first[spec.name].shape if first else fixed_shape(spec)) is None:
            raise InputError(f"cannot prepare {spec}: its shape is not fixed; give the session dims, or prepare inputs")
        arrays[spec.name] = _aligned_zeros(spec, shape)
        if first:
            arrays[spec.name][...] = first[spec.name]
    shapes = {spec.name: shape for spec in outputs if (shape := fixed_shape(spec)) is not None}
    if any(spec.name not in shapes for spec in outputs):
        shapes = _try_shapes(runner, arrays)
    # For an output that is also an input, ONNX Runtime hands back the input and writes nothing.
    results = {s.name: arrays[s.name] if s.name in arrays else _aligned_zeros(s, shapes[s.name]) for s in outputs}
    return Buffers(arrays, results, {spec.name: element_type(spec) for spec in (*inputs, *outputs)})


def bind(runner: SessionRunner, buffers: Buffers) -> Callable[[], object]:
    """A call that runs the session on these buffers."""
    binding = runner.session.io_binding()
    _bind_on_host(binding.bind_input, buffers.inputs, buffers.types)
    _bind_on_host(binding.bind_output, buffers.outputs, buffers.types)

    def run() -> None:
        # With run options, even empty ones, ONNX Runtime's wrapper of this call takes 50 microseconds longer.
        runner.check_process()
        runner.session.run_with_iobinding(binding)

    if runner.backend in (CPU, "iree-cpu"):
        return run

    def upload_and_run() -> None:
        # ONNX Runtime copies an input to a device when it is bound, and not when it is run.
        with device_work(runner.backend):
            _bind_on_host(binding.bind_input, buffers.inputs, buffers.types)
            run()

    return upload_and_run


def _try_shapes(runner: SessionRunner, inputs: Values) -> dict[str, tuple[int, ...]]:
    """The outputs' shapes in two runs. Either may fail: zero is no divisor, and one is not always an index."""
    found = []
    for feeds in inputs, {name: np.ones_like(array) for name, array in inputs.items()}:
        with suppress(InputError):
            found.append({name: value.shape for name, value in runner.run(feeds).items()})
    if not found:
        raise InputError("cannot find the outputs' shapes, since a trial run fails; give prepare() valid inputs")
    for name, shape in found[0].items():
        if shape != found[-1][name]:
            raise InputError(f"cannot prepare output {name!r}: its shape depends on the inputs' values; use run()")
    return found[0]


def _bind_on_host(bind: Callable[..., None], arrays: Mapping[str, Array], types: Mapping[str, ElementType]) -> None:
    for name, array in arrays.items():
        bind(name, "cpu", 0, int(types[name]), array.shape, array.ctypes.data)


def _aligned_zeros(spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    size = math.prod(shape) * np.dtype(spec.dtype).itemsize
    try:
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError) as error:
        raise InputError(f"cannot prepare {spec}: {error}") from error
    return np.ndarray(shape, spec.dtype, memory, -memory.ctypes.data % _ALIGNMENT)
