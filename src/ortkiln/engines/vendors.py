"""Typed options of the vendors' providers, and the keys under which each provider reads them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from ortkiln.declarations import Affects, OptionSet, as_text, declared, option, spell_options
from ortkiln.errors import OptionError
from ortkiln.options import ROUNDING
from ortkiln.parsers import between, one_of, parse_bytes, parse_folder, parse_switch

# Sizes by the name of an input, or TensorRT's own text: "x:1x3x224x224,y:1x8".
Shapes: TypeAlias = Mapping[str, tuple[int, ...]] | str
_HALF = {True: "float16"}  # TF32 has its mantissa
_UNITS = dict.fromkeys(["CPUAndGPU", "CPUAndNeuralEngine", "ALL"], "float16")
_TRT_DIR = ("ORT_TENSORRT_CACHE_PATH",)
_MIGRAPHX_CACHE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"


def _parse_shapes(given: object) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in _spell_shapes(given).rstrip(", ").split(","):
        name, _, sizes = map(str.strip, entry.rpartition(":"))
        if not name or not re.fullmatch(r"[0-9]{1,10}( *x *[0-9]{1,10})*", sizes.lower()):
            raise ValueError("give the sizes of each input, as in x:1x3x224x224,y:1x8")
        shapes[name] = tuple(map(int, sizes.lower().split("x")))
    return shapes


def _spell_shapes(shapes: Any) -> str:
    if not isinstance(shapes, Mapping):
        return as_text(shapes)
    return ",".join(f"{name}:{'x'.join(re.findall(r'[^][(), ]+', str(sizes)))}" for name, sizes in shapes.items())


_shapes_option = partial(option, None, _parse_shapes, Affects.CODE, takes_text=False, spell=_spell_shapes)


class VendorOptions(OptionSet):
    """Parses each field when it is made, so that a value and its text give equal objects. None is the default."""

    def __post_init__(self) -> None:
        for name, entry in declared(self).items():
            value = entry.read(name, getattr(self, name))
            object.__setattr__(self, name, entry.find_default() if value is None else value)

    def _provider_options(self) -> dict[str, str]:
        """Without those of a cache."""
        texts, known = spell_options(self, Affects.ANSWERS, Affects.CODE, Affects.NOTHING), declared(self)
        return {known[name].key: text for name, text in texts.items() if known[name].key}

    def _cache_options(self, folder: Path) -> dict[str, str]:
        return {declared(self)["cache_dir"].key: str(folder)}


class _GpuOptions(VendorOptions):
    device_id: int = option(0, between(0, 2**31 - 1), Affects.CODE, key="device_id")
    """The GPU's number."""


class CudaOptions(_GpuOptions):
    """For the back end `cuda`."""

    tf32: bool = option(True, parse_switch, Affects.ANSWERS, key="use_tf32", rounds=_HALF)
    """Rounds the operands of products to TF32, which has the mantissa of float16."""
    cuda_graph: bool = option(False, parse_switch, Affects.NOTHING, key="enable_cuda_graph")
    """Replays a captured graph, which has [further needs](backends.md#cuda-graphs)."""


class TensorRtOptions(_GpuOptions):
    """For the back end `tensorrt`. Its provider refuses 1 and 0 for a switch."""

    fp16: bool = option(False, parse_switch, Affects.ANSWERS, key="trt_fp16_enable", spell=str, rounds=_HALF)
    """Lets layers compute in float16."""
    tf32: bool = option(True, parse_switch, Affects.ANSWERS, rounds=_HALF)
    """`True` needs the variable `NVIDIA_TF32_OVERRIDE` unset, and `False` needs it at `0`."""
    sparsity: bool = option(False, parse_switch, Affects.CODE, key="trt_sparsity_enable", spell=str)
    """Allows kernels for sparse weights."""
    workspace_bytes: int | None = option(None, parse_bytes, Affects.CODE, key="trt_max_workspace_size")
    """The most scratch memory, as in `2G`. Default: No limit."""
    builder_optimization_level: int = option(3, between(0, 5), Affects.CODE, key="trt_builder_optimization_level")
    """0 to 5. Higher levels take longer to build."""
    auxiliary_streams: int = option(-1, between(-1, 2**31 - 1), Affects.CODE, key="trt_auxiliary_streams")
    """The most streams beside the main one. -1 is TensorRT's choice."""
    min_shapes: Shapes | None = _shapes_option(key="trt_profile_min_shapes")
    """The smallest inputs, as `{"x": (1, 3, 224, 224)}` or `"x:1x3x224x224"`. Give all three shapes or none."""
    opt_shapes: Shapes | None = _shapes_option(key="trt_profile_opt_shapes")
    """The inputs to tune for."""
    max_shapes: Shapes | None = _shapes_option(key="trt_profile_max_shapes")
    """The largest inputs."""
    cache_dir: Path | None = option(None, parse_folder, Affects.FILES, key="trt_engine_cache_path", variables=_TRT_DIR)
    """Keeps the engines, in a subfolder for each model."""
    cuda_graph: bool = option(False, parse_switch, Affects.NOTHING, key="trt_cuda_graph_enable", spell=str)
    """Replays a captured graph, which has [further needs](backends.md#cuda-graphs)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workspace_bytes == 0:
            raise OptionError("option 'workspace_bytes' must be above 0; leave it out for no limit")
        given = [shapes for shapes in (self.min_shapes, self.opt_shapes, self.max_shapes) if isinstance(shapes, dict)]
        if given and (len(given) < 3 or any(shapes.keys() != given[0].keys() for shapes in given)):
            raise OptionError("min_shapes, opt_shapes and max_shapes must all be given, for the same inputs")
        for name in given[0] if given else ():
            low, best, high = (shapes[name] for shapes in given)
            same_rank = len(low) == len(best) == len(high)
            if not same_rank or any(not a <= b <= c for a, b, c in zip(low, best, high, strict=True)):
                raise OptionError(
                    f"the shapes of {name!r} must have one rank and min_shapes <= opt_shapes <= max_shapes, "
                    f"but are {list(low)}, {list(best)} and {list(high)}"
                )

    def _provider_options(self) -> dict[str, str]:
        # The provider has no key for TF32. TensorRT reads this variable, which holds for the whole process.
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        if override != (None if self.tf32 else "0"):
            need = "unset" if self.tf32 else "set to 0"
            found = "unset" if override is None else repr(override)
            raise OptionError(f"TensorRT with tf32={self.tf32} needs NVIDIA_TF32_OVERRIDE {need}, but it is {found}")
        return super()._provider_options() | {"trt_engine_cache_enable": "False"}

    def _cache_options(self, folder: Path) -> dict[str, str]:
        return super()._cache_options(folder) | {"trt_engine_cache_enable": "True"}


class CoreMlOptions(VendorOptions):
    """For the back end `coreml`."""

    model_format: str = option("MLProgram", one_of("MLProgram", "NeuralNetwork"), Affects.CODE, key="ModelFormat")
    """`MLProgram` or `NeuralNetwork`."""
    compute_units: str = option("ALL", one_of("CPUOnly", *_UNITS), Affects.ANSWERS, key="MLComputeUnits", rounds=_UNITS)
    """`ALL`, `CPUOnly`, `CPUAndGPU` or `CPUAndNeuralEngine`."""
    cache_dir: Path | None = option(None, parse_folder, Affects.FILES, key="ModelCacheDirectory")
    """Keeps the compiled models, in a subfolder for each."""


class MiGraphXOptions(_GpuOptions):
    """For the back end `migraphx`."""

    precision: str = option("exact", one_of("exact", "fp16", "bf16"), Affects.ANSWERS, rounds=ROUNDING)
    """`fp16` or `bf16` sets the provider's `migraphx_fp16_enable` or `migraphx_bf16_enable`."""
    cache_dir: Path | None = option(None, parse_folder, Affects.FILES, key="migraphx_model_cache_dir")
    """Keeps the compiled models, in a subfolder for each. The plugin's key is `cache_dir`."""

    def _provider_options(self) -> dict[str, str]:
        if os.environ.get(_MIGRAPHX_CACHE, "").strip():  # Some releases let it override the option.
            raise OptionError(
                f"with {_MIGRAPHX_CACHE} set, MIGraphX can answer with another checkpoint's weights; "
                "unset it, and give the folder as MiGraphXOptions(cache_dir=...)"
            )
        narrow = {} if self.precision == "exact" else {f"migraphx_{self.precision}_enable": "1"}
        return super()._provider_options() | narrow


class DirectMlOptions(_GpuOptions):
    """For the back end `directml`."""


SIZES_ON_CPU = ("cuda", "directml")  # They have kernels for single nodes, and leave arithmetic on sizes to the CPU.
PLUGIN_KEYS = {"migraphx_model_cache_dir": "cache_dir"}  # where a vendor's plugin differs from its built-in provider
# By the name of the back end, which is also the keyword for its options.
VENDORS: dict[str, tuple[str, type[VendorOptions]]] = {
    "tensorrt": ("TensorrtExecutionProvider", TensorRtOptions),
    "cuda": ("CUDAExecutionProvider", CudaOptions),
    "coreml": ("CoreMLExecutionProvider", CoreMlOptions),
    "migraphx": ("MIGraphXExecutionProvider", MiGraphXOptions),
    "directml": ("DmlExecutionProvider", DirectMlOptions),
}
