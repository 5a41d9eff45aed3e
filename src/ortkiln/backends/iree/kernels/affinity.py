"""Keeps each worker on the same part of every kernel's work, so that it finds its operands in its own cache.

IREE gives a workgroup to whichever worker asks first. So a workgroup ignores its number, and claims another: the next
of its worker's own range, or if that has run out, of a neighbour's. The claims are counted on a *board* of int64, which
lasts as long as the virtual machine. Dispatches that may overlap use different rows of it.
"""

from __future__ import annotations

from ortkiln.backends.iree.kernels.memory import Memory
from ortkiln.backends.iree.mlir import Value
from ortkiln.graph import dims
from ortkiln.options import MAX_THREADS

ROWS = 8
ROW = dims.symbol("board_row", 0, ROWS - 1)  # which the host chooses for each dispatch
_MOST_RANGES = 64  # Further workers share them.

# The board starts with the number of known workers, and a sign of each. A row has the number of its claims, and then
# that of each range, each in a cache line of its own.
_LINE = 8
_FIRST_ROW = _LINE + MAX_THREADS
_ROW_LENGTH = _LINE * (1 + _MOST_RANGES)
BOARD_BYTES = 8 * (_FIRST_ROW + ROWS * _ROW_LENGTH)


def claim_workgroup(board: Memory, row: Value, groups: Value, workers: Value) -> Value:
    """A number below `groups` that no other call gets. Exactly that many calls must be made; they leave zeros."""
    code, start = board.code, row * _ROW_LENGTH + _FIRST_ROW
    ranges = code.apply("min", code.apply("min", workers, groups), _MOST_RANGES)

    def counter(part: Value) -> Value:
        return start + (part + 1) * _LINE

    def attempt(turn: Value, _: Value) -> list[Value]:
        part = code.apply("rem", turn, ranges)
        group = groups * part / ranges + board.add_atomically(1, counter(part))
        return [turn + 1, code.where(group < groups * (part + 1) / ranges, group, -1)]

    def clear() -> None:
        code.loop(-1, ranges, 1, lambda part: board.store(code.constant(0), counter(part)))

    _, group = code.repeat(lambda _, group: group < 0, attempt, [_number_worker(board), code.constant(-1)])
    code.branch(code.equal(board.add_atomically(1, start), groups - 1), clear)
    return group


def _number_worker(board: Memory) -> Value:
    """Workers are told apart by their stacks. A wrong number would cost only speed."""
    code = board.code
    frame = code.effect(f'llvm.call_intrinsic "llvm.frameaddress.p0"({code.constant(0, "i4")}) : (i32) -> !llvm.ptr')
    sign, known = code.effect(f"llvm.ptrtoint {frame} : !llvm.ptr to i64") >> 16, board.load(0)
    known = code.apply("min", known, MAX_THREADS - 1)

    def is_another(number: Value) -> Value:
        return (number < known) & ~code.equal(board.load(number + _LINE), sign)

    def enter() -> list[Value]:
        new = board.add_atomically(1, 0) & (MAX_THREADS - 1)
        board.store(sign, new + _LINE)
        return [new]

    [number] = code.repeat(is_another, lambda number: [number + 1], [code.constant(0)])
    return code.branch(number < known, lambda: [number], enter)[0]
