import os
import subprocess
import sys
import zlib
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import numpy as np
import pytest

from helpers import normal, our_session, parse

# Each example costs a compilation, so the default profile tries few. `--hypothesis-profile thorough` tries many.
_COMMON = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
    "report_multiple_bugs": False,
}
hypothesis.settings.register_profile("quick", max_examples=5, derandomize=True, **_COMMON)
hypothesis.settings.register_profile("thorough", max_examples=200, derandomize=False, **_COMMON)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--interpret", action="store_true", help="run core graphs in NumPy instead of compiling them")
    parser.addoption("--full-load", action="store_true", help="run tests/server at full size")


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory, request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ORTKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ORTKILN_KEY_FILE", str(tmp_path_factory.mktemp("user") / "signing.key"))
        patch.setenv("ORTKILN_PROGRESS", "0")  # or a slow machine would add to what tests expect on standard error
        patch.delenv("ORTKILN_LOAD_COMPILED", raising=False)
        if request.config.getoption("--interpret"):
            from interpreter import Interpreter

            patch.setattr(
                "ortkiln.backends.cpu.backend.CpuBackend.build", lambda backend, program: Interpreter(program)
            )
        yield


@pytest.fixture(scope="module", params=[pytest.param("local-task", id=pytest.HIDDEN_PARAM), "mlx"])
def each_backend(request):
    """For suites that hold on any back end: each test runs again with MLX behind `our_session`."""
    if request.param == "mlx":
        pytest.importorskip("mlx.core", reason="MLX is not installed: pip install 'ortkiln[mlx]'")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(our_session.__kwdefaults__, "driver", request.param)
        yield request.param


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def run_script(request):
    """Runs a script of the repository, which must succeed, and returns its last line.

    It gets a process of its own because it forks, which is not safe once sessions have started threads.
    """

    def run(path, *arguments):
        command = [sys.executable, Path(request.config.rootpath, path), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        lines = [line for line in done.stdout.splitlines() if not line.startswith("partial")]
        assert done.returncode == 0, "\n".join([*lines, done.stderr])
        return lines[-1]

    return run


@pytest.fixture
def dense():
    """Doubles its input."""
    return parse("g (float[batch, 4] x) => (float[batch, 4] y) { y = MatMul(x, w) }", w=2 * np.eye(4, dtype="f4"))


@pytest.fixture
def mixed():
    """`dense`, beside a node that only the CPU provider runs."""
    return parse(
        """g (float[batch, 4] x, string[1] s) => (float[batch, 4] y, string[1] t) {
            y = MatMul(x, w)
            t = StringConcat(s, s)
        }""",
        w=2 * np.eye(4, dtype="f4"),
    )


@pytest.fixture
def x(rng):
    return normal(rng, 3, 4)


@pytest.fixture
def iree_runtime(monkeypatch):
    """CPU sessions run the printed host program, as they do under Tracy."""
    monkeypatch.setattr("ortkiln.backends.cpu.backend.is_traced", lambda: True)
