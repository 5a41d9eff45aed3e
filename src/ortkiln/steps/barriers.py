"""Puts barriers only between steps that depend on each other."""

from __future__ import annotations

from ortkiln.steps.records import Barrier, Branch, Buffer, Copy, Dispatch, Fill, Loop, Read, Step, Steps, with_bodies


def place_barriers(steps: Steps) -> Steps:
    """Nothing is under way when a body starts or ends, so each is looked at by itself."""
    placed: list[Step] = []
    read, written = set[Buffer](), set[Buffer]()

    for step in steps:
        uses, writes = _accesses(step)
        conflicts = not written.isdisjoint(uses) or not read.isdisjoint(writes)
        if conflicts or (written and isinstance(step, Branch | Loop)):
            placed.append(Barrier())
        if conflicts or isinstance(step, Branch | Loop | Read):
            read, written = set(), set()
        read |= uses
        written |= writes
        placed.append(with_bodies(step, place_barriers))
    return [*placed, Barrier()] if written else placed


def _accesses(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """The buffers that a step uses while later ones may start, and those of them that it writes."""
    match step:
        case Dispatch():
            return {*step.buffers}, {*step.writes}
        case Copy():
            return {step.source, step.target}, {step.target}
        case Fill():
            return {step.target}, {step.target}
    return set(), set()
