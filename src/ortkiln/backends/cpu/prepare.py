"""Fits the fused operators to the kernels that a target has."""

from __future__ import annotations

from functools import partial

from ortkiln.backends.cpu.kernels import attention, block_dense, dense, winograd
from ortkiln.backends.cpu.kernels.exactness import sensitive_nodes
from ortkiln.backends.cpu.operands import choose_dot, convert_attention, convert_operands
from ortkiln.fusions.epilogues import extend_epilogues
from ortkiln.graph import dims
from ortkiln.graph.builder import Graph
from ortkiln.graph.core import ELEMENTWISE, VIEWS, Tensor
from ortkiln.graph.fused import PORTABLE, Formula, has_fused_type
from ortkiln.graph.rewriting import Uses, prune, rewrite
from ortkiln.options import Options
from ortkiln.targets import Target

_MOST_TAPS = 49
_LONG_ROW, _LONG_FOLD = 64, 16384  # elements


def prepare(g: Graph, target: Target, options: Options) -> None:
    """Afterwards there is no `contract`, and each fused operator has a kernel and its operands' layout for it."""
    isa, bfloat16 = target.isa, options.precision == "bf16"

    def has_kernel(node: Tensor) -> bool:
        return bool(isa) and has_fused_type(node) and all(x.size != 0 for x in (node, *node.args))

    def expand(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        return PORTABLE[node.op](g, node) if node.op in PORTABLE and not has_kernel(node) else None

    def pack_dense(node: Tensor, *, bfloat16: bool) -> Tensor:
        assert isa
        return dense.pack(g, convert_operands(g, node, choose_dot(node, isa, bfloat16=bfloat16)), isa)

    def pack(g: Graph, node: Tensor, uses: Uses) -> Tensor | None:
        may_transform = options.winograd and node not in sensitive
        if node.op == "contract" and not node.is_constant:
            if not has_kernel(node):
                return _sum_of_products(g, node)
            node = g.node("dense", node.args, node.shape, node.dtype, **node.attrs, formula=Formula())
        if isa and node.op == "dense":
            # Winograd's transforms would multiply bfloat16's rounding errors, and it gains more than bfloat16 does.
            exactly = partial(pack_dense, bfloat16=False)
            fewer = winograd.rewrite_convolution(g, node, isa.lanes, exactly) if may_transform else None
            return pack_dense(node, bfloat16=bfloat16) if fewer is None else fewer
        if node.op == "reduce" and _has_few_long_folds(node):
            return _reduce_rows_first(g, node)
        if node.op == "reduce" and _folds_small_windows(node):
            return g.node("fold", node.args, node.shape, node.dtype, **node.attrs)
        if isa and node.op == "block_dense":
            return block_dense.pack(g, node, isa)
        if isa and node.op == "attention":
            return attention.pack(g, convert_attention(g, node, isa, bfloat16=bfloat16))
        return None

    rewrite(g, expand)
    convolves = any(node.attrs.get("depth") == 3 for node in g.main.walk())
    sensitive = sensitive_nodes(g) if convolves else set()
    rewrite(g, pack)
    # So that whatever makes a product's operand writes it in the narrow type.
    extend_epilogues(g, {"dense": 2, "normalize": 1, "from_winograd": winograd.MAIN_OPERANDS})
    prune(g)


def _folds_small_windows(node: Tensor) -> bool:
    """Pooling and depthwise convolution. Spelled out, they fuse with the padding before and the steps after."""
    [x] = node.args
    taps = dims.product(x.shape[axis] for axis in node.attrs["axes"])
    if node.is_constant or not isinstance(taps, int) or not 0 < taps <= _MOST_TAPS:
        return False
    while x.op != "window" and x.op in VIEWS | ELEMENTWISE:
        x = max(x.args, key=lambda arg: dims.estimate(arg.size))
    return x.op == "window"


def _has_few_long_folds(node: Tensor) -> bool:
    """Workers divide a reduction's results among them, so one result would occupy only one."""
    [x], axes = node.args, node.attrs["axes"]
    if node.is_constant or node.size != 1 or x.rank - 1 not in axes:
        return False
    rows, length = dims.estimate(dims.product(x.shape[:-1])), dims.estimate(x.shape[-1])
    return rows > 1 and length >= _LONG_ROW and rows * length >= _LONG_FOLD


def _reduce_rows_first(g: Graph, node: Tensor) -> Tensor:
    [x] = node.args
    rows = g.node("reduce", [x], (*x.shape[:-1], 1), node.dtype, **{**node.attrs, "axes": (x.rank - 1,)})
    return g.node("reduce", [rows], node.shape, node.dtype, **node.attrs)


def _sum_of_products(g: Graph, node: Tensor) -> Tensor:
    (a, b), batch, depth = node.args, node.attrs["batch"], node.attrs["depth"]
    rows = a.rank - batch - depth
    a, b = g.cast(a, node.dtype), g.cast(b, node.dtype)
    products = g.reshape(a, (*a.shape, 1)) * g.reshape(b, b.shape[:batch] + (1,) * rows + b.shape[batch:])
    return g.reduce("add", products, range(a.rank - depth, a.rank), keepdims=False)
