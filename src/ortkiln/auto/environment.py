"""The environment through which `ortkiln exec` reaches every Python below it."""

from __future__ import annotations

import json
import os

VARIABLE = "ORTKILN_EXEC"
_STARTUP = os.path.join(os.path.dirname(__file__), "startup")  # noqa: PTH118, PTH120 (pathlib is slow to import)


def enabling_environment(**settings: object) -> dict[str, str]:
    """`settings` are the arguments of `Policy.parse`."""
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return os.environ | {VARIABLE: json.dumps(settings), "PYTHONPATH": path}
