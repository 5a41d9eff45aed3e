"""Carries what a signal handler raises in a hook, such as KeyboardInterrupt, to the code that called ONNX Runtime."""

from __future__ import annotations

import sys
from types import FrameType


def raise_in(caller: FrameType, error: BaseException) -> None:
    """Raises the error as soon as the frame's call of ONNX Runtime has ended.

    An exception cannot cross ONNX Runtime, which raises one of its own for the failed hook. Python would not act on a
    new signal until that had passed the user's `except KeyboardInterrupt`. A profile function can replace it.
    """
    call = caller.f_lasti
    error.__traceback__ = error.__context__ = None  # Their frames view tensors that are about to be freed.

    def watch(frame: FrameType, event: str, argument: object) -> None:
        if frame is caller or caller.f_lasti != call:
            raise error  # which also removes this function

    sys.setprofile(watch)
