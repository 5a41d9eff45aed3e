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


@pytest.fixture
def become_another(monkeypatch, tmp_path):
    """Call it, and the rest of the test is a user who has compiled nothing yet. It returns where their key would be."""

    def become():
        monkeypatch.setenv("ORTKILN_KEY_FILE", str(key := tmp_path / "another" / "signing.key"))
        return key

    return become
