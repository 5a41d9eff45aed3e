"""Which build of IREE's runtime the process is to load: the plain one, or the one that records for Tracy."""

from __future__ import annotations

import os

from ortkiln.declarations import from_environment
from ortkiln.parsers import one_of

RUNTIME_VARIABLE, IREE_VARIABLE = "ONNXRUNTIME_EP_IREE_PY_RUNTIME", "IREE_PY_RUNTIME"


def chosen_runtime() -> str | None:
    """None leaves it to IREE's own variable."""
    return from_environment([RUNTIME_VARIABLE], one_of("default", "tracy"))


def is_traced() -> bool:
    return (chosen_runtime() or os.environ.get(IREE_VARIABLE)) == "tracy"
