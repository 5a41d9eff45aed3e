"""Recognizes a convolution. The core operators spell it as a product whose left operand is an image's windows."""

from __future__ import annotations

from typing import NamedTuple, TypeVar

from ortkiln.graph import dims, ops
from ortkiln.graph.builder import scalar_value
from ortkiln.graph.core import Tensor
from ortkiln.graph.dims import Dim

Size = TypeVar("Size", int, Dim)


class Slide(NamedTuple):
    """The windows along one axis. Tap `k` of window `i` is at `i * step + k * dilation - low`."""

    taps: int
    step: int
    dilation: int
    low: Dim

    def reach(self, count: Size) -> Size:
        """How many positions so many windows in a row cover."""
        return (count - 1) * self.step + (self.taps - 1) * self.dilation + 1


POINT = Slide(taps=1, step=1, dilation=1, low=0)


def typical_side(size: Dim) -> int:
    """For choices that affect only speed. An image's sides are longer than other axes of unknown size."""
    return size if isinstance(size, int) else 3 * dims.estimate(size)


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
    return _recognize(taps.args[0], taps.get(ops.TransposeAttrs).perm) if taps.op is ops.TRANSPOSE else None


def as_any_convolution(taps: Tensor) -> Convolution | None:
    """Also of an image with one channel."""
    return _of_one_channel(taps) if taps.op is ops.RESHAPE else as_convolution(taps)


def _of_one_channel(taps: Tensor) -> Convolution | None:
    """Moving a single channel to the end is a reshape."""
    [used], channel = taps.args, taps.rank // 2
    perm = (*range(channel), *range(channel + 1, taps.rank), channel)
    is_moved = used.rank == taps.rank and taps.shape[-1:] == (1,) and taps.shape == tuple(used.shape[at] for at in perm)
    return _recognize(used, perm) if is_moved else None


def _recognize(used: Tensor, perm: tuple[int, ...]) -> Convolution | None:
    windows = used
    while windows.op is ops.SLICE and _keeps_origin(windows.get(ops.SliceAttrs)):
        windows = windows.args[0]
    if windows.op is not ops.WINDOW:
        return None
    found = Convolution(windows, used, perm)
    channels = found.image.rank - 1
    return found if found.perm[-1] == channels and channels not in found.attrs.axes else None


def zero_padded(taps: Tensor, *, grouped: bool = False) -> tuple[Tensor, Slide, Slide] | None:
    """If `taps` is the windows of an image: that beneath its padding of zeros, and the windows along its two axes.

    An image with one spatial axis is a single line.
    """
    convolution = as_any_convolution(taps)
    if not convolution or not convolution.is_standard(grouped=grouped):
        return None
    image, (axes, steps, dilations) = convolution.image, convolution.attrs
    lows: list[Dim] = [0] * len(axes)
    while image.op is ops.PAD and scalar_value(image.args[1]) == 0:
        inner = image.args[0]
        if any(size != image.shape[axis] for axis, size in enumerate(inner.shape) if axis not in axes):
            break
        lows = [low + more for low, more in zip(lows, image.get(ops.PadAttrs).lows[1 : 1 + len(axes)], strict=True)]
        image = inner
    slides = [POINT]
    for count, step, dilation, low in zip(convolution.windows.shape[image.rank :], steps, dilations, lows, strict=True):
        if not isinstance(count, int) or not isinstance(step, int):
            return None
        slides.append(Slide(count, step, dilation, low))
    return (image, slides[-2], slides[-1]) if image.rank - grouped == len(slides) + 1 <= 4 else None


def _keeps_origin(attrs: ops.SliceAttrs) -> bool:
    return set(attrs.starts) == {0} and set(attrs.steps) == {1}
