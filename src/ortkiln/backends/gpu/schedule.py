"""Decides which tensors a GPU stores: those that a CPU would, and what its own kernels' limits add."""

from __future__ import annotations

from collections.abc import Iterable

from ortkiln.backends.gpu.kernels.attention import RUNNING_ATTENTION
from ortkiln.backends.gpu.kernels.products import PRODUCT
from ortkiln.backends.gpu.targets import MOST_READS
from ortkiln.graph import fused
from ortkiln.graph.core import Tensor
from ortkiln.graph.indexing import beneath_views
from ortkiln.steps.schedule import Schedule

_CHEAP = 4  # a chain of up to this many simple operations costs less than a pass over memory


class GpuSchedule(Schedule):
    def _store_shared(self) -> list[Tensor]:
        """Products, attention, softmax and normalization read an element of their operands several times."""
        for node in self._nodes:
            if node.op in (PRODUCT, RUNNING_ATTENTION, fused.SOFTMAX, fused.NORMALIZE):
                for operand in map(beneath_views, node.args if node.op.products else node.args[:1]):
                    if not operand.is_constant and self._cost.get(operand, 0) > _CHEAP:
                        self.stored.add(operand)
        return super()._store_shared()

    def _split_expressions(self, computed: Iterable[Tensor]) -> None:
        computed = list(computed)
        super()._split_expressions(computed)
        for node in computed:
            inlined = [arg for arg in node.args if arg not in self.stored and len(self._sources.get(arg, ())) > 1]
            inlined.sort(key=lambda arg: len(self._sources[arg]))
            while len(self.reads(node)) > MOST_READS:
                self.stored.add(inlined.pop())
            self._sources[node] = self.reads(node)
