"""Keeps workers awake at barriers.

IREE's workers sleep after 10 microseconds there. Waking one takes longer than many a kernel, above all in a virtual
machine. So the last dispatch before a barrier gets spare workgroups, in which a worker that has run out of work spins
while another is busy. They are claimed last, and they never wait for a worker that has not started.
"""

from __future__ import annotations

from ortkiln.backends.iree.convention import STATUS_BUSY
from ortkiln.backends.iree.kernels.memory import Memory
from ortkiln.backends.iree.mlir import Value

# An instruction that spares the core's other thread, and the number of them in about half a millisecond.
_PAUSES = {"x86_64": ("pause", 2**14), "aarch64": ("isb", 2**15)}
_NO_PAUSE = ("nop", 2**19)


def count_busy(status: Memory, change: int) -> None:
    status.add_atomically(change, STATUS_BUSY)


def wait_while_busy(status: Memory, architecture: str) -> None:
    code, (pause, most) = status.code, _PAUSES.get(architecture, _NO_PAUSE)

    def spin(count: Value) -> list[Value]:
        code.emit(f'llvm.inline_asm has_side_effects "{pause}", "~{{memory}}" : () -> ()')
        return [count + 1]

    code.repeat(lambda count: (count < most) & (status.load(STATUS_BUSY) > 0), spin, [code.constant(0)])
