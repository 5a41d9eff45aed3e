"""Recognizes a convolution. The core operators spell it as a product whose left operand is an image's windows."""

from __future__ import annotations

from typing import NamedTuple

from ortkiln.graph import ops
from ortkiln.graph.core import Tensor


class Convolution(NamedTuple):
    windows: Tensor  # the `WINDOW` node, of an image with its channels last
    used: Tensor  # the same, or a slice of it that starts where it does
    perm: tuple[int, ...]  # from `used` to the product's operand

    @property
    def attrs(self) -> ops.WindowAttrs:
        return self.windows.get(ops.WindowAttrs)

    @property
    def image(self) -> Tensor:
        return self.windows.args[0]

    def is_standard(self, *, grouped: bool) -> bool:
        """Whether `[n, pixels..., group, channels]` becomes `[group, n, windows..., taps..., channels]`."""
        rank = len(self.attrs.axes)
        channel = rank + 1 + grouped
        perm = (*[rank + 1] * grouped, *range(rank + 1), *range(channel + 1, channel + 1 + rank), channel)
        has_all_taps = self.used.shape[rank + 1 :] == self.windows.shape[rank + 1 :]
        return self.attrs.axes == tuple(range(1, rank + 1)) and self.perm == perm and has_all_taps


def as_convolution(taps: Tensor) -> Convolution | None:
    """If `taps` is the sliding windows of an image, with the channels last."""
    if taps.op is not ops.TRANSPOSE:
        return None
    windows = taps.args[0]
    while windows.op is ops.SLICE and _keeps_origin(windows.get(ops.SliceAttrs)):
        windows = windows.args[0]
    if windows.op is not ops.WINDOW:
        return None
    found = Convolution(windows, taps.args[0], taps.get(ops.TransposeAttrs).perm)
    channels = found.image.rank - 1
    return found if found.perm[-1] == channels and channels not in found.attrs.axes else None


def _keeps_origin(attrs: ops.SliceAttrs) -> bool:
    return set(attrs.starts) == {0} and set(attrs.steps) == {1}
