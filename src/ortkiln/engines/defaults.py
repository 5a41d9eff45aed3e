"""The back ends that suit this machine, for a caller who names none."""

from __future__ import annotations

import platform
import sys
from importlib.util import find_spec

from ortkiln.backends.gpu.discovery import all_gpus
from ortkiln.engines.names import AMD_ROUTER, CPU
from ortkiln.engines.providers import is_installed
from ortkiln.engines.vendors import VENDORS


def default_backends(*, iree_gpus: bool = False) -> tuple[str, ...]:
    """The likely fastest first. A GPU that is emulated on the processor is never among them, nor is MLX's CPU device.

    `iree_gpus` adds our own back ends for GPUs, for a caller that checks their answers.
    """
    on_apple_gpu = (sys.platform, platform.machine()) == ("darwin", "arm64")
    gpus = all_gpus() if iree_gpus else ()
    return (
        *(["mlx"] if on_apple_gpu and find_spec("mlx") else []),
        *filter(is_installed, (*VENDORS, AMD_ROUTER)),
        *(f"iree-{gpu.driver}" for gpu in gpus if gpu.index == 0 and not gpu.is_software),
        "iree-cpu",
        CPU,
    )
