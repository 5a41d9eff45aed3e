"""A BERT-shaped encoder with seeded weights, for trying ortkiln without a model or a network."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

_OPSET, _IR_VERSION = 14, 8  # before LayerNormalization and Gelu were operators, as in most published encoders


def build_encoder(
    *,
    layers: int = 6,
    hidden: int = 384,
    heads: int = 12,
    intermediate: int = 1536,
    vocabulary: int = 8192,
    positions: int = 4096,
) -> onnx.ModelProto:
    """The nodes that PyTorch's exporter writes for BERT. The default layers are those of all-MiniLM-L6-v2."""
    g = _Graph()
    length = g.op("Slice", g.op("Shape", "input_ids"), g.ints([1]), g.ints([2]))
    position_ids = g.op("Slice", g.ints([range(positions)]), g.ints([0]), length, g.ints([1]))
    words = g.op("Gather", g.weight(vocabulary, hidden), "input_ids")
    x = _normalize(g, g.op("Add", words, g.op("Gather", g.weight(positions, hidden), position_ids)), hidden)

    visible = g.op("Cast", g.op("Unsqueeze", "attention_mask", g.ints([1, 2])), to=onnx.TensorProto.FLOAT)
    mask = g.op("Mul", g.op("Sub", g.floats(1), visible), g.floats(np.finfo(np.float32).min))
    for _ in range(layers):
        attended = _dense(g, _attention(g, x, mask, hidden, heads), hidden, hidden)
        x = _normalize(g, g.op("Add", attended, x), hidden)
        expanded = _gelu(g, _dense(g, x, hidden, intermediate))
        x = _normalize(g, g.op("Add", _dense(g, expanded, intermediate, hidden), x), hidden)
    g.nodes[-1].output[0] = "last_hidden_state"

    declare = onnx.helper.make_tensor_value_info
    inputs = [declare(name, onnx.TensorProto.INT64, ["batch", "sequence"]) for name in ("input_ids", "attention_mask")]
    output = declare("last_hidden_state", onnx.TensorProto.FLOAT, ["batch", "sequence", hidden])
    graph = onnx.helper.make_graph(g.nodes, "encoder", inputs, [output], g.initializers)
    return onnx.helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._rng = np.random.default_rng(0)

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def ints(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.int64))

    def floats(self, values: ArrayLike) -> str:
        return self._constant(np.asarray(values, np.float32))

    def weight(self, *shape: int, mean: float = 0.0) -> str:
        """Scaled so that a product with it keeps its input's variance."""
        return self.floats(mean + self._rng.standard_normal(shape, np.float32) / math.sqrt(shape[0]))

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(onnx.numpy_helper.from_array(array, name))
        return name


def _dense(g: _Graph, x: str, width: int, out_width: int) -> str:
    return g.op("Add", g.weight(out_width), g.op("MatMul", x, g.weight(width, out_width)))


def _normalize(g: _Graph, x: str, width: int) -> str:
    centered = g.op("Sub", x, g.op("ReduceMean", x, axes=[-1]))
    variance = g.op("ReduceMean", g.op("Pow", centered, g.floats(2)), axes=[-1])
    normalized = g.op("Div", centered, g.op("Sqrt", g.op("Add", variance, g.floats(1e-12))))
    return g.op("Add", g.op("Mul", normalized, g.weight(width, mean=1)), g.weight(width))


def _gelu(g: _Graph, x: str) -> str:
    gate = g.op("Add", g.op("Erf", g.op("Div", x, g.floats(math.sqrt(2)))), g.floats(1))
    return g.op("Mul", g.op("Mul", x, gate), g.floats(0.5))


def _attention(g: _Graph, x: str, mask: str, hidden: int, heads: int) -> str:
    leading = [g.op("Unsqueeze", g.op("Gather", g.op("Shape", x), g.ints(axis)), g.ints([0])) for axis in (0, 1)]

    def reshape(value: str, *trailing: int) -> str:
        return g.op("Reshape", value, g.op("Concat", *leading, g.ints(trailing), axis=0))

    def project(*perm: int) -> str:
        return g.op("Transpose", reshape(_dense(g, x, hidden, hidden), heads, hidden // heads), perm=perm)

    query, key, value = project(0, 2, 1, 3), project(0, 2, 3, 1), project(0, 2, 1, 3)
    scores = g.op("Div", g.op("MatMul", query, key), g.floats(math.sqrt(hidden // heads)))
    mixed = g.op("MatMul", g.op("Softmax", g.op("Add", scores, mask), axis=-1), value)
    return reshape(g.op("Transpose", mixed, perm=[0, 2, 1, 3]), hidden)
