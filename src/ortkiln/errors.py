"""The exceptions that ortkiln raises."""


class Error(Exception):
    """Base of every error that ortkiln raises on purpose."""


class OptionError(Error):
    """An option is unknown, or its value is not valid."""


class ModelError(Error):
    """A model is missing or cannot be read."""


class InputError(Error):
    """The inputs of a run are not valid for the model."""


class BackendUnavailable(Error):
    """The requested back end is unknown or cannot be used on this machine."""


class CompileError(Error):
    """The compiler failed, crashed or ran out of time."""


class ArtifactError(Error):
    """A compiled model is damaged, is too new, or cannot be used on this machine."""
