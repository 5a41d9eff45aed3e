"""Interpolation weights, which resizing and sampling share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from ortkiln.graph.core import Tensor


class Tap(NamedTuple):
    """One of the input positions on an axis that an output reads."""

    place: Tensor
    weight: Tensor


def add_up(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def cubic_inner(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic kernel for distances up to 1."""
    return (distance * (a + 2) - (a + 3)) * distance * distance + 1


def cubic_outer(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic kernel for distances from 1 to 2."""
    return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a


def cubic_weights(fraction: Tensor, a: float) -> list[Tensor]:
    """For the four taps around a position that lies `fraction` past the second."""
    rest = 1 - fraction
    return [cubic_outer(fraction + 1, a), cubic_inner(fraction, a), cubic_inner(rest, a), cubic_outer(2 - fraction, a)]
