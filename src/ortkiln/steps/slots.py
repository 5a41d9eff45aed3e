"""Lets tensors that are never alive at once share a slot."""

from __future__ import annotations

from collections import defaultdict

from ortkiln.graph import dims
from ortkiln.steps.records import Buffer, Memory, Reserve, Step, Steps, buffers_of, walk, with_bodies, with_buffers

_SLOTS_CONSIDERED = 256  # of the free ones; a wide graph frees thousands at once
_MOST_WASTE = 16  # A tensor this many times smaller than the nearest slot gets a new one.


def assign_slots(steps: Steps) -> tuple[Steps, int]:
    """Takes steps in which each tensor has a slot to itself. Returns them with shared slots, and the number of these.

    A tensor belongs to the innermost list of steps that holds all its uses, and lives from the first to the last.
    """
    assignment = _Assignment(steps)
    return assignment.assign(steps), len(assignment.lengths)


class _Assignment:
    def __init__(self, steps: Steps) -> None:
        self.lengths: list[int] = []  # estimates, for each shared slot
        self._free: list[int] = []
        self._shared: dict[Buffer, Buffer] = {}
        self._wanted: dict[Buffer, int] = defaultdict(int)
        for step in walk(steps):
            if isinstance(step, Reserve):
                self._wanted[step.slot] = max(self._wanted[step.slot], dims.estimate(step.length))

    def assign(self, steps: Steps) -> Steps:
        used = [_slots_in([step]) for step in steps]
        last_use = {slot: at for at, slots in enumerate(used) for slot in slots if slot not in self._shared}
        assigned = []
        for at, (step, slots) in enumerate(zip(steps, used, strict=True)):
            named = {*buffers_of(step)}
            new = [slot for slot in slots if slot not in self._shared]
            # One that only this step's bodies use is left to them.
            self._shared |= {slot: self._take(slot) for slot in new if last_use[slot] > at or slot in named}
            held = [slot for slot in slots if last_use.get(slot) == at and slot in self._shared]
            assigned.append(self._renumber(step))
            self._free += [self._shared.pop(slot).number for slot in held]
        return assigned

    def _renumber(self, step: Step) -> Step:
        return with_bodies(with_buffers(step, lambda buffer: self._shared.get(buffer, buffer)), self.assign)

    def _take(self, tensor: Buffer) -> Buffer:
        """The free slot that is nearest in length, of those the last used, which is likeliest to be in a cache."""
        wanted = self._wanted[tensor] + 64

        def misfit(slot: int) -> float:
            return max(wanted / self.lengths[slot], self.lengths[slot] / wanted)

        slot = min(reversed(self._free[-_SLOTS_CONSIDERED:]), key=misfit, default=None)
        if slot is None or wanted * _MOST_WASTE < self.lengths[slot]:
            slot = len(self.lengths)
            self.lengths.append(wanted)
        else:
            self._free.remove(slot)
            self.lengths[slot] = max(self.lengths[slot], wanted)
        return Buffer(Memory.SLOT, slot)


def _slots_in(steps: Steps) -> list[Buffer]:
    used = dict.fromkeys(buffer for step in walk(steps) for buffer in buffers_of(step))
    return [buffer for buffer in used if buffer.memory is Memory.SLOT]
