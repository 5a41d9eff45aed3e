"""Threads of one workgroup that work on one result together."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.codegen.mlir import Value
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.targets import WORKGROUP_SIZE
from ortkiln.graph import dims
from ortkiln.graph.core import DType
from ortkiln.graph.dims import Dim
from ortkiln.graph.meanings import identity_of
from ortkiln.graph.op import Op

_LEAST_SHARE = 4  # of terms for a thread
_LEAST_NEIGHBOURS = 8  # threads that read neighbouring elements, which then fill a sector of the cache
_BUSY = 2**16  # this many threads fill a GPU
_RADIX = 16


class Team:
    """Teams are `interleaved` if neighbouring results read neighbouring elements; else their own threads do."""

    def __init__(self, k: GpuKernel, count: Dim, terms: Dim, *, interleaved: bool = False, width: int = 1) -> None:
        """`width` is the number of neighbouring elements that a thread reads at once."""
        self._k, self._count = k, count
        wanted = dims.estimate(terms) // _LEAST_SHARE
        if isinstance(terms, dims.Poly):
            wanted *= 2  # idle threads cost less than a long row does on few
        if interleaved:
            wanted = min(wanted, WORKGROUP_SIZE // max(_LEAST_NEIGHBOURS // width, _LEAST_NEIGHBOURS // 2))
        if interleaved and isinstance(count, int):
            wanted = min(wanted, _BUSY // max(count, 1))
        self.size = min(1 << max(wanted, 1).bit_length() - 1, WORKGROUP_SIZE)
        self._teams = WORKGROUP_SIZE // self.size
        if interleaved:
            self._number, self.member, self._stride = k.thread % self._teams, k.thread // self._teams, self._teams
        else:
            self._number, self.member, self._stride = k.thread // self.size, k.thread % self.size, 1
        self.is_real: Dim = 1

    def launch(self, body: Callable[[Dim], None], enabled: Dim = 1) -> None:
        """Runs `body(number)` for each result. Spare teams must reach the barriers too, so they repeat the last."""
        k = self._k

        def one_group(group: Dim) -> None:
            number = k.let(group * self._teams + self._number)
            self.is_real = dims.less(number, self._count)
            body(k.let(dims.minimum(number, self._count - 1)))

        k.counts[self._count] = None
        k.launch(enabled * dims.ceil_div(self._count, self._teams), one_group)

    def once(self, body: Callable[[], None]) -> None:
        self._k.when(dims.all_of(self.is_real, dims.equal(self.member, 0)), body)

    def total(self, kind: Op, dtype: DType, count: Dim, term: Callable[[Dim], Value]) -> Value:
        """The reduction of `count` terms, for each member."""
        k = self._k

        def take_in(at: Dim, total: Value) -> list[Value]:
            return [k.code.combine(kind, total, term(at))]

        identity = k.code.constant(identity_of(kind, dtype), dtype)
        return self.join(kind, *k.loop(self.member, count, self.size, take_in, [identity]))

    def join(self, kind: Op, value: Value) -> Value:
        """The reduction of the members' values, for each of them."""
        code, target, joined = self._k.code, self._k.target, 1
        if target.has_shuffles and value.dtype.itemsize == 4:
            while joined < self.size and joined * self._stride < target.subgroup_size:
                value = code.combine(kind, value, code.exchange(value, joined * self._stride, target.subgroup_size))
                joined *= 2
        if joined > 1:
            return value if joined == self.size else self._gather(kind, value, 0, self.size, joined)
        distinct = self.size
        while distinct > 1:
            left = max(distinct // _RADIX, 1)
            value, distinct = self._gather(kind, value, self.member % left, distinct, left), left
        return value

    def before(self, kind: Op, value: Value) -> Value:
        """The reduction of the values of the earlier members."""
        return self._gather(kind, value, 0, self.size, 1, lambda other: dims.less(other, self.member))

    def _gather(
        self, kind: Op, value: Value, start: Dim, stop: int, step: int, wanted: Callable[[Dim], Dim] | None = None
    ) -> Value:
        k, code = self._k, self._k.code
        shared, first = k.shared(value.dtype, WORKGROUP_SIZE), k.thread - self.member * self._stride
        shared.store(value, k.size(k.thread))
        code.barrier()

        def take_in(offset: Dim, total: Value) -> list[Value]:
            more = code.combine(kind, total, shared.load(k.size(first + (start + offset) * self._stride)))
            return [code.where(k.size.holds(wanted(start + offset)), more, total) if wanted else more]

        return k.loop(0, stop, step, take_in, [code.constant(identity_of(kind, value.dtype), value.dtype)])[0]
