"""Models and feeds with any of ONNX's element types, also those that ONNX Runtime does not exchange with NumPy."""

import ctypes

import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from helpers import cpu_session, our_session, parse
from ortkiln.graph.source import ElementType


def element(name):
    return ElementType[name.upper()]


def dtype_of(name):
    return helper.tensor_dtype_to_np_dtype(element(name))


def integers(rng, name, *shape):
    """Uniform over the whole range of an integer type."""
    bits = int(name.lstrip("uint"))
    low = 0 if name.startswith("u") else -(2 ** (bits - 1))
    return rng.integers(low, low + 2**bits, shape, np.uint64 if low == 0 else np.int64).astype(dtype_of(name))


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.05, shape), np.float32)


def many_outputs(inputs, nodes, opset=25, **weights):
    """A model with an output for each pair of a type and the text of a node."""
    body = "\n".join(f"y{number} = {node}" for number, (_, node) in enumerate(nodes))
    outputs = ", ".join(f"{name}[] y{number}" for number, (name, _) in enumerate(nodes))
    model = parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)
    model.ir_version = 13
    return model


def _to_value(array):
    tensor = numpy_helper.from_array(np.asarray(array))
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(tensor.dims), tensor.data_type)
    if tensor.raw_data:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, len(tensor.raw_data))
    return value


def _to_array(value):
    size = value.tensor_size_in_bytes()
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(helper.make_tensor("", value.element_type(), value.shape(), content, raw=True))


def run(session, feed):
    values = session.run_with_ort_values(None, {name: _to_value(array) for name, array in feed.items()})
    return [_to_array(value) for value in values]


def _bits(array, any_nan):
    bits = array.view(f"u{array.itemsize}")
    with np.errstate(invalid="ignore"):
        return np.where(array != array, ~bits.dtype.type(0), bits) if any_nan else bits


def assert_same_bits(model, *feeds, any_nan=True):
    """Like `assert_matches_reference` without a tolerance. With `any_nan`, a NaN's sign and payload are free."""
    ours, reference = our_session(model), cpu_session(model)
    wrong = []
    for feed in feeds:
        for node, actual, expected in zip(model.graph.node, run(ours, feed), run(reference, feed), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), node
            differs = _bits(actual, any_nan) != _bits(expected, any_nan)
            if differs.any():
                places = np.flatnonzero(differs)[:6]
                name = f"{node.output[0]} = {node.op_type}({', '.join(node.input)}) of {actual.dtype}"
                wrong.append(
                    f"{name}: {differs.sum()} differ; at {places}, {actual.flat[places]} for {expected.flat[places]}"
                )
    assert not wrong, "\n".join(wrong)
