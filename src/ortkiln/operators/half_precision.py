"""Where 16-bit floats are rounded between nodes: just where the CPU provider rounds them.

It runs a float16 node for which it has no kernel in float32, between casts, and then drops the casts that cancel. So
a chain of arithmetic neither rounds nor overflows until it reaches an output, or a node that has a float16 kernel.
"""

from __future__ import annotations

from collections import defaultdict

from ortkiln.graph import storage
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import F32, Tensor
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode

# The operators that have 16-bit kernels on x86. These give nothing but values that they were given, or round already.
_EXACT = frozenset(
    {"BitCast", "Cast", "Clip", "Compress", "Concat", "ConstantOfShape", "DequantizeLinear", "Dropout", "Expand"}
    | {"Flatten", "Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Identity", "If"}
    | {"IsInf", "IsNaN", "Loop", "Max", "Min", "QuantizeLinear", "Reshape", "ReverseSequence", "Round", "Scan", "Shape"}
    | {"Sign", "Slice", "Split", "Squeeze", "TensorScatter", "Transpose", "Unsqueeze"}
    | {"ExternDispatch"}  # our own, which takes its operands as they are declared
)
_COMPUTING = frozenset(
    {"Attention", "Celu", "GatedAdd", "GroupQueryAttention", "LayerNormalization", "MatMulNBits", "Mod"}
    | {"RMSNormalization", "RotaryEmbedding", "ScaledSiLU", "Scatter", "ScatterElements", "ScatterND", "Shrink"}
    | {"SimplifiedLayerNormalization", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"}
)
# The versions from which these have one.
_SINCE = {"Attention": 23, "Celu": 28, "Clip": 12, "Max": 12, "Min": 12}


class Rounding:
    """For one graph. Rules see 16-bit values as float32, and this says what each node receives and gives."""

    def __init__(self, source: SourceGraph) -> None:
        self._source = source
        self._makers = {name: node for node in source.nodes for name in node.outputs if name}
        self._readers: dict[str, list[SourceNode]] = defaultdict(list)
        for node in source.nodes:
            for name in node.reads():
                self._readers[name].append(node)
        self._widened = {node for node in source.nodes if self._lacks_kernel(node) or self._is_isolated(node)}

    def origin(self, reader: SourceNode, name: str) -> str:
        """The value that `reader` gets for `name`: that before a Cast to float16, if the Cast cancels."""
        cast = self._makers.get(name)
        if cast is None or cast.op_type != "Cast" or reader not in self._widened or not self._is_half(name):
            return name
        readers, before = self._readers[name], self._source.values[cast.inputs[0]].type
        if before == ElementType.FLOAT:
            cancels = all(other.op_type != "Cast" for other in readers)
        else:
            cancels = before != ElementType.FLOAT16 and self._widened.issuperset(readers) and not self._leaves(name)
        return cast.inputs[0] if cancels else name

    def input_type(self, reader: SourceNode, name: str) -> ElementType | None:
        """The type whose kernel the CPU provider runs. Kernels differ in limits, and in what they make of NaN."""
        return ElementType.FLOAT if reader in self._widened and self._is_half(name) else self._source.values[name].type

    def received(self, g: Graph, reader: SourceNode | None, name: str, x: Tensor) -> Tensor:
        """`x` is the value of `origin(reader, name)`. With no reader, it leaves a body."""
        if not self._is_half(name):
            return x
        maker = self._makers.get(name)
        # What a body reads from the graph around it is rounded there.
        is_outer = maker is None and name not in self._source.inputs and name not in self._source.constants
        is_wide = maker in self._widened and not (reader and self._takes_wide(reader, name))
        return storage.rounded(g, x, ElementType.FLOAT16) if is_outer or is_wide else g.cast(x, F32)

    def given(self, g: Graph, maker: SourceNode, name: str, y: Tensor) -> Tensor:
        element = self._source.values[name].type
        is_short = element in (ElementType.FLOAT16, ElementType.BFLOAT16)
        rounds = is_short and maker.op_type in _COMPUTING and maker not in self._widened
        return storage.rounded(g, y, element) if element and rounds else y

    def _takes_wide(self, reader: SourceNode, name: str) -> bool:
        if reader.op_type != "Cast":
            return reader in self._widened
        [result] = reader.outputs
        if self._source.values[result].type == ElementType.FLOAT and not self._leaves(result):
            return True
        return not self._leaves(name) and all(n.op_type == "Cast" or n in self._widened for n in self._readers[name])

    def _is_half(self, name: str) -> bool:
        return name in self._source.values and self._source.values[name].type == ElementType.FLOAT16

    def _leaves(self, name: str) -> bool:
        return name in self._source.outputs

    def _lacks_kernel(self, node: SourceNode) -> bool:
        has_kernel = node.op_type in _EXACT or node.op_type in _COMPUTING
        return any(map(self._is_half, node.inputs)) and not (has_kernel and node.version >= _SINCE.get(node.op_type, 0))

    def _is_isolated(self, node: SourceNode) -> bool:
        """A node with a kernel is widened too if its neighbours all are. Of variadic operands the first counts."""
        operands = node.inputs[:1] if node.op_type in ("Concat", "Max", "Min") else node.inputs
        results = [name for name in node.outputs[: 1 if node.op_type == "Split" else None] if self._is_half(name)]
        if not results or not any(map(self._is_half, operands)) or any(map(self._leaves, node.outputs)):
            return False
        if node.bodies:
            return False
        makers = [self._makers[name] for name in operands if name in self._makers and self._is_half(name)]
        neighbours = [*makers, *(reader for name in results for reader in self._readers[name])]
        return any(name in self._makers for name in node.inputs) and all(map(self._lacks_kernel, neighbours))
