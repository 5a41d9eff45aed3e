"""Which kernels compute a stored tensor, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ortkiln.backends.cpu.kernels import attention, block_dense, dense, loops, rows, sorting, winograd
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.graph.core import FUSIBLE, Tensor

GENERATORS: Mapping[str, Sequence[Callable[[CpuKernel, Tensor], None]]] = {
    **{op: [loops.materialize] for op in FUSIBLE},
    "verify": [loops.verify],
    "reduce": [loops.reduce],
    "scan": [loops.scan],
    "scatter": [loops.start_scatter, loops.scatter],
    "argsort": [sorting.argsort],
    "softmax": [rows.softmax],
    "normalize": [rows.normalize],
    "dense": [dense.dense],
    "to_winograd": [winograd.to_winograd],
    "from_winograd": [winograd.from_winograd],
    "quantize_blocks": [block_dense.quantize_blocks],
    "block_dense": [block_dense.block_dense],
    "attention": [attention.attention],
}
