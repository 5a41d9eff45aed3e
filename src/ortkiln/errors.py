"""The exceptions that ortkiln raises."""

from enum import IntEnum


class Status(IntEnum):
    """ONNX Runtime's codes, by which its Python API picks the type of an exception."""

    FAIL = 1
    INVALID_ARGUMENT = 2
    NOT_IMPLEMENTED = 9


class Error(Exception):
    """Base of every error that ortkiln raises on purpose."""


class OptionError(Error):
    """An option is unknown, or its value is not valid."""


class ModelError(Error):
    """A model is missing or cannot be read."""


class InputError(Error):
    """The inputs of a run are not valid for the model."""


class RefusedRun(InputError):
    """It reaches the caller of a session as ONNX Runtime's exception for `status`."""

    def __init__(self, message: str, status: int = Status.FAIL) -> None:
        super().__init__(message)
        self.status = status


class BackendUnavailable(Error):
    """The requested back end is unknown or cannot be used on this machine."""


class CompileError(Error):
    """The compiler failed, crashed or ran out of time."""


class CompileTimeout(CompileError):
    """The compiler ran out of time."""


class ArtifactError(Error):
    """A compiled model is damaged, is too new, or cannot be used on this machine."""


class TooLarge(ArtifactError):
    """A compiled model would pass protobuf's 2 GB, unless its archive goes into a side file."""
