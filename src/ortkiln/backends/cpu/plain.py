"""A CPU under IREE's own runtime, as Tracy and IREE's tools see it. Sessions otherwise use the executor."""

from __future__ import annotations

from ortkiln.backends.cpu.machine_code import LLVM_FLAGS
from ortkiln.backends.iree.host import HostStyle

FLAGS = (
    "--compile-from=executable-configurations",  # the module is written at the level of IREE's HAL
    "--iree-hal-link-executables=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--verify=false",
    *LLVM_FLAGS,
)
HOST_STYLE = HostStyle("HostVisible|DeviceLocal", "Transfer|DispatchStorage|Mapping", wide_sizes=True)
MOST_SCRATCH_BYTES = 2**19
WORKER_FLAGS = (f"--task_worker_stack_size={2**19}", f"--task_worker_local_memory={MOST_SCRATCH_BYTES}")
