import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

from processes import ROOT

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np, onnxruntime as ort, psutil
import ortkiln
from server.workloads import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
"""


@pytest.fixture
def amount(request):
    """Chooses between the amount for CI and that for `--full-load`."""
    return lambda quick, full: full if request.config.getoption("--full-load") else quick


@pytest.fixture
def script(tmp_path):
    """Runs Python in a new process, which must end in time, succeed, stay silent and leave no temporary file."""

    def run(text):
        (temporary := tmp_path / "temporary").mkdir(exist_ok=True)
        command = [
            sys.executable,
            "-Xfaulthandler",
            "-Wignore::DeprecationWarning",
            "-c",
            PRELUDE + textwrap.dedent(text),
        ]
        environment, pipe = (
            os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]), "TMPDIR": str(temporary)},
            subprocess.PIPE,
        )
        with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=pipe, start_new_session=True) as process:
            try:
                errors = process.communicate(timeout=100)[1].decode()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0 and not errors, errors
        assert not [*temporary.glob("ortkiln*")]

    return run
