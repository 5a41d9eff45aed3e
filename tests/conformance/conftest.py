import pytest


@pytest.fixture
def back_end_flags(request):
    return ["--interpret"] * request.config.getoption("--interpret")
