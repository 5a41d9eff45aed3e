import os
import zlib

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import numpy as np
import pytest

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
        patch.delenv("ORTKILN_LOAD_COMPILED", raising=False)
        if request.config.getoption("--interpret"):
            from interpreter import Interpreter

            patch.setattr("ortkiln.backends.iree.cpu.CpuBackend.build", Interpreter)
        yield


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
