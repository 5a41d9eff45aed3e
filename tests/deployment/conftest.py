import pytest

from ortkiln.backends.iree import toolchain
from ortkiln.errors import CompileError


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


@pytest.fixture
def remove_compiler(monkeypatch):
    """Call it, and the rest of the test finds the compiler's package missing."""

    def missing():
        raise CompileError("the package iree-base-compiler is not installed")

    return lambda: monkeypatch.setattr(toolchain, "_package", missing)
