import importlib.util

import pytest

from ortkiln.backends.gpu.discovery import list_gpus


@pytest.fixture(params=["local-task", "vulkan", "mlx"])
def driver(request):
    if request.param == "vulkan" and not list_gpus("vulkan"):
        pytest.skip("there is no Vulkan device")
    if request.param == "mlx" and not importlib.util.find_spec("mlx"):
        pytest.skip("MLX is not installed")
    return request.param
