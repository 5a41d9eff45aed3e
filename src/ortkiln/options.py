"""The provider's options."""

from __future__ import annotations

import enum
import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ortkiln.declarations import Affects, OptionSet, declared, option, spell_options
from ortkiln.dim_specs import DimSpec, format_dim_specs, parse_dim_specs
from ortkiln.fleet import find_targets, split_list
from ortkiln.parsers import SWITCH, between, look_up, one_of, parse_bytes, parse_folder, parse_path, parse_switch

MAX_THREADS = 256
ROUNDING = {"fp16": "float16", "bf16": "bfloat16", "tf32": "float16"}  # by `precision`; TF32 has that mantissa
TRUST_VARIABLE = "ORTKILN_LOAD_COMPILED"
_LIBRARIES = {"win32": "IREECompiler.dll", "darwin": "libIREECompiler.dylib"}
COMPILER_LIBRARY = _LIBRARIES.get(sys.platform, "libIREECompiler.so")
_COMPILER_VARIABLES = ("IREE_EP_COMPILER_LIB", "IREE_EP_COMPILER_LIB_DIR")
_THREAD_COUNT = f"be a whole number from 1 to {MAX_THREADS}, or 0 for the default"
_DEVICE_NUMBER = "be a device's number, as `ortkiln devices` shows it"
_LEVELS = {f"{prefix}{level}": f"O{level}" for prefix in ("", "-", "o", "-o") for level in range(4)}
_MAX_TIMEOUT = 604_800  # A week. Far larger timeouts overflow the operating system's timers.


class Trust(enum.StrEnum):
    """Whose stored code a session runs."""

    NOBODY = "0"
    OWN = "own"  # what this user's ortkiln wrote
    ANYBODY = "1"


_TRUST = {"own": Trust.OWN} | {word: Trust.ANYBODY if on else Trust.NOBODY for word, on in SWITCH.items()}
_parse_trust = look_up(_TRUST, "be own (only code that this user compiled), 1 (any code) or 0 (none)")


def _user_cache() -> Path:
    from platformdirs import user_cache_path

    return user_cache_path("ortkiln")


def _parse_kernel_folder(text: str) -> Path | None:
    if text and not os.path.isdir(parse_path(text)):  # noqa: PTH112
        raise ValueError("name a folder that exists")
    return parse_path(text) if text else None


def _parse_compiler(text: str) -> Path | None:
    path = parse_path(text) / COMPILER_LIBRARY if os.path.isdir(parse_path(text)) else parse_path(text)  # noqa: PTH112
    if text and not os.path.isfile(path):  # noqa: PTH113
        raise ValueError(
            f"name IREE's compiler library, or a folder that holds {COMPILER_LIBRARY}. Search order: the provider or "
            f"session option, {', '.join(_COMPILER_VARIABLES)}, the package iree-base-compiler"
        )
    return path if text else None


def _parse_target_cpu(text: str) -> str:
    find_targets(text)
    return ",".join(split_list(text))


def _parse_target_arch(text: str) -> str | None:
    """Which names are valid depends on the device, so its back end checks that."""
    if not re.fullmatch(r"[A-Za-z0-9_.:+,\s-]*", text):
        raise ValueError("name an architecture, such as gfx1100 or sm_90")
    return ",".join(split_list(text)) or None


def _parse_timeout(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= _MAX_TIMEOUT:
            return float(text)
    raise ValueError(f"be a number of seconds above 0 and up to {_MAX_TIMEOUT}")


class Options(OptionSet):
    """What a user can set, as provider options or as `ep.iree.NAME` session entries."""

    threads: int = option(0, between(0, MAX_THREADS, _THREAD_COUNT), Affects.NOTHING)
    """The most threads of ORT's pool that work on one run: 1 to 256. `intra_op_num_threads` sizes that pool.
    Default: The session entry `session.intra_op_num_threads`, else the cores that the process may use.
    With `session.intra_op_thread_affinities`, the whole pool."""
    precision: str = option(
        "exact", one_of("exact", "bf16", "fp16", "tf32"), Affects.ANSWERS, kept=True, rounds=ROUNDING
    )
    """`bf16`, `fp16` or `tf32` rounds the operands of matrix products to that type. Sums and normalization stay
    float32. [Each back end](backends.md#precision) has its own needs."""
    winograd: bool = option(True, parse_switch, Affects.ANSWERS, kept=True)
    """`0` computes all of a CPU's 3x3 convolutions directly, which is slower. By default Winograd's method is used
    where it keeps the answer. It rounds somewhat more coarsely than a direct sum: ResNet-50 stays within 1e-6."""
    enable_inplace_outputs: bool = option(True, parse_switch, Affects.CODE, kept=True)
    """Outputs whose shapes follow from the inputs' are written straight into ORT's buffers. `0` copies them."""
    device_id: int | None = option(None, between(0, 2**31, _DEVICE_NUMBER), Affects.CODE)
    """A GPU's number among the [devices](backends.md#devices) of its driver.
    Default: The device that the session chose."""

    target_cpu: str = option("host", _parse_target_cpu, Affects.CODE)
    """`x86-64`, `x86-64-v2`, `x86-64-v3` (AVX2), `x86-64-v3-vnni`, `x86-64-v4` (AVX-512), `x86-64-v4-vnni`,
    `x86-64-v4-bf16`, `aarch64`, `aarch64-dot`, `aarch64-i8mm`, `aarch64-bf16` or `riscv64`. One that this processor
    cannot run leaves every node on the CPU provider. A compiled model gets code for each of [a
    list](../guides/deployment.md#compile-for-a-fleet), such as `x86-64-v3,aarch64` or `fleet`. A session uses the best
    of a list that runs here."""
    target_arch: str | None = option(None, _parse_target_arch, Affects.CODE)
    """A GPU architecture, such as `gfx1100` or `sm_90`, or a list of them. A CPU ignores it. Default: The device's."""
    dim_specs: tuple[DimSpec, ...] = option((), parse_dim_specs, Affects.CODE, kept=True, spell=format_dim_specs)
    """Ranges of named sizes to compile variants for, such as `batch(1,1)`: see [Variants](#variants-for-known-sizes)"""
    opt_level: str = option("O0", look_up(_LEVELS, "be O0, O1, O2 or O3"), Affects.CODE, kept=True)
    """`O0` to `O3`, for IREE's own passes, which a CPU's kernels skip. Our checks and LLVM's optimization apply at
    every level, so expect no gain."""
    compile_timeout: float = option(600, _parse_timeout, Affects.NOTHING)
    """Seconds for one partition, after which it stays on the CPU provider. The cache remembers that, so only a longer
    timeout tries it again."""
    background_compile: bool = option(True, parse_switch, Affects.NOTHING)
    """The CPU provider answers runs of [unusual shapes](limits.md#unusual-shapes) while their program compiles. With
    `0` they wait for it, as they always do in the commands that time or check a model."""
    progress: bool = option(True, parse_switch, Affects.NOTHING, variables=("ORTKILN_PROGRESS",))
    """Once a session has waited 2 s for the compiler, a terminal shows a line of progress. Elsewhere ORT logs one
    warning, if the session's log level allows. `0` does neither."""
    compiler_lib_path: Path | None = option(None, _parse_compiler, Affects.CODE, variables=_COMPILER_VARIABLES)
    """IREE's compiler library, or its folder. It must be of the installed runtime's minor version, and still needs the
    package's tools. One that does not load is an error. The cache knows it by its path, size and time of change.
    Default: the library of `iree-base-compiler`."""
    extern_kernel_path: Path | None = option(None, _parse_kernel_folder, Affects.CODE)
    """The folder of the objects for [`ExternDispatch`](extern-dispatch.md)."""

    cache: bool = option(True, parse_switch, Affects.NOTHING)
    """`0` neither reads nor writes the cache."""
    cache_dir: Path = option(_user_cache, parse_folder, Affects.NOTHING, variables=("ORTKILN_CACHE_DIR",))
    """The folder of [the cache](cache.md). Default: `ortkiln` in the user's cache folder."""
    cache_limit: int = option(2**30, parse_bytes, Affects.NOTHING)
    """Bytes, with `K`, `M`, `G` or `T` for powers of 1024. Past it, the entries used least recently go."""
    load_compiled: Trust = option(Trust.OWN, _parse_trust, Affects.NOTHING, variables=(TRUST_VARIABLE,))
    """Whose stored code runs: `own`, only what this user's ortkiln wrote; `1`, any; `0`, none. Otherwise the compiled
    model's source graph is compiled."""
    save_intermediates: bool = option(False, parse_switch, Affects.FILES)
    """`1` [keeps](#kept-files) each program's MLIR, VMFB and IRPA files. If the compiler fails, it keeps the MLIR."""
    enable_ep_context_cache: bool = option(False, parse_switch, Affects.FILES)
    """`1` keeps the VMFB and IRPA files. To skip compilation in later sessions you need only the cache."""

    @property
    def kept(self) -> dict[str, str]:
        """Those that shape a program on any machine. They hold for a compiled model wherever it goes."""
        return {name: text for name, text in spell_options(self).items() if declared(self)[name].kept}

    @property
    def input_files(self) -> dict[str, Path]:
        """The files and folders that code is made from, by their options' names."""
        return {name: path for name in spell_options(self, Affects.CODE) if isinstance(path := vars(self)[name], Path)}


parse_options = Options.parse
