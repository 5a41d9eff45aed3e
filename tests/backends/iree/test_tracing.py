"""Tracy listens on the network, so it is loaded only in a network namespace that has nothing but loopback."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from provider.support import SUPPORTED, SUPPORTED_RESULT

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SESSION = f"""
import sys
from provider.support import X, create
assert create({SUPPORTED!r}).run(None, {{"x": X}})[0].tolist() == {SUPPORTED_RESULT}
print(*[name for name in sys.modules if name.startswith("iree.") and name.endswith("._runtime") and "libs" in name])
"""
# TRACY_NO_EXIT makes the session's process wait until its events have been collected.
CAPTURE = """
import os, subprocess, sys
with subprocess.Popen([sys.executable, "-c", sys.argv[1]], env=os.environ | {"TRACY_NO_EXIT": "1"}) as session:
    try:
        subprocess.run([sys.argv[2], "-a", "127.0.0.1", "-o", sys.argv[3]], check=True, timeout=150)
        sys.exit(session.wait(150))
    finally:
        session.kill()
"""


def run(variant, *arguments, prefix=()):
    environment = os.environ | {"ONNXRUNTIME_EP_IREE_PY_RUNTIME": variant, "PYTHONPATH": str(Path(__file__).parents[2])}
    return subprocess.run([*prefix, sys.executable, "-c", *arguments], env=environment, capture_output=True, text=True)


@pytest.fixture
def isolated():
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("`unshare` and `ip` cannot make a network namespace here")
    return ISOLATED


def test_by_default_a_cpu_session_loads_no_runtime_of_iree():
    finished = run(" Default ", SESSION)

    assert (finished.returncode, finished.stdout.split()) == (0, [])


def test_another_value_is_an_error():
    assert "ONNXRUNTIME_EP_IREE_PY_RUNTIME is 'trace'; it must be default or tracy" in run("trace", SESSION).stderr


def test_tracy_records_a_session(isolated, tmp_path):
    tool = Path(sys.executable).with_name("iree-tracy-capture")

    finished = run("tracy", CAPTURE, SESSION, tool, tmp_path / "run.tracy", prefix=isolated)

    assert finished.returncode == 0, finished.stderr
    assert "iree._runtime_libs_tracy._runtime" in finished.stdout
    assert "iree._runtime_libs._runtime" not in finished.stdout
    assert int(re.search(r"Zones: ([\d,]+)", finished.stdout)[1].replace(",", "")) > 10


def test_tracy_cannot_replace_a_runtime_that_is_loaded(isolated):
    finished = run("tracy", "import iree._runtime.libs, ortkiln.backends.iree.extension", prefix=isolated)

    assert "has loaded IREE's 'default' runtime already" in finished.stderr
