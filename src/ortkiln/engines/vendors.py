"""Typed options of the vendors' providers, and the keys under which each provider reads them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, TypeAlias

from ortkiln.errors import OptionError
from ortkiln.options import parse_bytes, parse_folder, parse_named, parse_switch, whole_number

# Sizes by the name of an input, or TensorRT's own text: "x:1x3x224x224,y:1x8".
Shapes: TypeAlias = Mapping[str, tuple[int, ...]] | str


def option(default: Any, parse: Callable[[str], Any], spell: Callable[[Any], str] = str) -> Any:
    """A field that takes a value or its text. `parse` raises a ValueError that says what the value must be."""
    return field(default=default, metadata={"parse": parse, "spell": spell})


def between(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        need = f"be a whole number from {least} to {most}"
        number = -whole_number(text[1:], most, need) if text.startswith("-") else whole_number(text, most, need)
        if number < least:
            raise ValueError(need)
        return number

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(f"be one of {', '.join(choices)}")

    return parse


def _parse_shapes(text: str) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for entry in text.rstrip(", ").split(","):
        name, _, sizes = map(str.strip, entry.rpartition(":"))
        if not name or not re.fullmatch(r"[0-9]{1,10}( *x *[0-9]{1,10})*", sizes):
            raise ValueError("give the sizes of each input, as in x:1x3x224x224,y:1x8")
        shapes[name] = tuple(map(int, sizes.split("x")))
    return shapes


def _spell_shapes(shapes: Any) -> str:
    if not isinstance(shapes, Mapping):
        return str(shapes)
    return ",".join(f"{name}:{'x'.join(re.findall(r'[^][(), ]+', str(sizes)))}" for name, sizes in shapes.items())


_DEVICE = between(0, 2**31 - 1)
_MIGRAPHX_CACHE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"


@dataclass(frozen=True, kw_only=True)
class Validated:
    """Parses each field when it is made, so that a value and its text give equal objects. None is the default."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if value is not None:
                text = entry.metadata["spell"](value).strip()
                value = parse_named(f"option {entry.name!r}", entry.metadata["parse"], text)
            object.__setattr__(self, entry.name, entry.default if value is None else value)

    @classmethod
    def of(cls, given: object, keyword: str) -> Self:
        """From an instance, or a mapping of its fields."""
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise OptionError(f"option {keyword!r} must be a {cls.__name__}, not {type(given).__name__}")
        values, known = {str(name).strip().lower(): given[name] for name in given}, [f.name for f in fields(cls)]
        for name in values.keys() - known:
            raise OptionError(f"unknown option {name!r} of {keyword}; its options are {', '.join(known)}")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class VendorOptions(Validated):
    @property
    def _rounds(self) -> str | None:
        """The float type whose rounding the provider may bring into a float32 model."""
        return None

    def _provider_options(self) -> dict[str, str]:
        """Without those of a cache."""
        raise NotImplementedError

    def _cache_root(self) -> Path | None:
        return getattr(self, "cache_dir", None)

    def _cache_options(self, folder: Path) -> dict[str, str]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class CudaOptions(VendorOptions):
    """For the back end `cuda`."""

    device_id: int = option(0, _DEVICE)
    tf32: bool = option(True, parse_switch)
    cuda_graph: bool = option(False, parse_switch)

    @property
    def _rounds(self) -> str | None:
        return "float16" if self.tf32 else None  # TF32 has the mantissa of float16

    def _provider_options(self) -> dict[str, str]:
        values = {"device_id": self.device_id, "use_tf32": self.tf32, "enable_cuda_graph": self.cuda_graph}
        return {key: str(int(value)) for key, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class TensorRtOptions(VendorOptions):
    """For the back end `tensorrt`."""

    device_id: int = option(0, _DEVICE)
    fp16: bool = option(False, parse_switch)
    tf32: bool = option(True, parse_switch)
    sparsity: bool = option(False, parse_switch)
    workspace_bytes: int | None = option(None, parse_bytes)
    builder_optimization_level: int = option(3, between(0, 5))
    auxiliary_streams: int = option(-1, between(-1, 2**31 - 1))
    min_shapes: Shapes | None = option(None, _parse_shapes, _spell_shapes)
    opt_shapes: Shapes | None = option(None, _parse_shapes, _spell_shapes)
    max_shapes: Shapes | None = option(None, _parse_shapes, _spell_shapes)
    cache_dir: Path | None = option(None, parse_folder)
    cuda_graph: bool = option(False, parse_switch)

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

    @property
    def _rounds(self) -> str | None:
        return "float16" if self.tf32 or self.fp16 else None

    def _provider_options(self) -> dict[str, str]:
        # The provider has no key for TF32. TensorRT reads this variable, which holds for the whole process.
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        if override != (None if self.tf32 else "0"):
            need = "unset" if self.tf32 else "set to 0"
            found = "unset" if override is None else repr(override)
            raise OptionError(f"TensorRT with tf32={self.tf32} needs NVIDIA_TF32_OVERRIDE {need}, but it is {found}")
        shapes = {"min": self.min_shapes, "opt": self.opt_shapes, "max": self.max_shapes}
        values = {
            "device_id": self.device_id,
            "trt_fp16_enable": self.fp16,
            "trt_sparsity_enable": self.sparsity,
            "trt_max_workspace_size": self.workspace_bytes,
            "trt_builder_optimization_level": self.builder_optimization_level,
            "trt_auxiliary_streams": self.auxiliary_streams,
            "trt_cuda_graph_enable": self.cuda_graph,
            "trt_engine_cache_enable": False,
            **{f"trt_profile_{kind}_shapes": _spell_shapes(sizes) for kind, sizes in shapes.items() if sizes},
        }
        return {key: str(value) for key, value in values.items() if value is not None}

    def _cache_root(self) -> Path | None:
        variable = os.environ.get("ORT_TENSORRT_CACHE_PATH", "").strip()
        return self.cache_dir or (parse_named("TensorRT's cache", parse_folder, variable) if variable else None)

    def _cache_options(self, folder: Path) -> dict[str, str]:
        return {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(folder)}


@dataclass(frozen=True, kw_only=True)
class CoreMlOptions(VendorOptions):
    """For the back end `coreml`."""

    model_format: str = option("MLProgram", _one_of("MLProgram", "NeuralNetwork"))
    compute_units: str = option("ALL", _one_of("ALL", "CPUOnly", "CPUAndGPU", "CPUAndNeuralEngine"))
    cache_dir: Path | None = option(None, parse_folder)

    @property
    def _rounds(self) -> str | None:
        return None if self.compute_units == "CPUOnly" else "float16"

    def _provider_options(self) -> dict[str, str]:
        return {"ModelFormat": self.model_format, "MLComputeUnits": self.compute_units}

    def _cache_options(self, folder: Path) -> dict[str, str]:
        return {"ModelCacheDirectory": str(folder)}


@dataclass(frozen=True, kw_only=True)
class MiGraphXOptions(VendorOptions):
    """For the back end `migraphx`."""

    device_id: int = option(0, _DEVICE)
    precision: str = option("exact", _one_of("exact", "fp16", "bf16"))
    cache_dir: Path | None = option(None, parse_folder)

    @property
    def _rounds(self) -> str | None:
        return ROUNDING.get(self.precision)

    def _provider_options(self) -> dict[str, str]:
        if os.environ.get(_MIGRAPHX_CACHE, "").strip():  # Some releases let it override the option.
            raise OptionError(
                f"with {_MIGRAPHX_CACHE} set, MIGraphX can answer with another checkpoint's weights; "
                "unset it, and give the folder as MiGraphXOptions(cache_dir=...)"
            )
        narrow = {} if self.precision == "exact" else {f"migraphx_{self.precision}_enable": "1"}
        return {"device_id": str(self.device_id), **narrow}

    def _cache_options(self, folder: Path) -> dict[str, str]:
        return {"migraphx_model_cache_dir": str(folder)}


@dataclass(frozen=True, kw_only=True)
class DirectMlOptions(VendorOptions):
    """For the back end `directml`."""

    device_id: int = option(0, _DEVICE)

    def _provider_options(self) -> dict[str, str]:
        return {"device_id": str(self.device_id)}


PLUGIN_KEYS = {"migraphx_model_cache_dir": "cache_dir"}  # where a vendor's plugin differs from its built-in provider
ROUNDING = {"fp16": "float16", "bf16": "bfloat16"}  # by a value of `precision`
# By the name of the back end, which is also the keyword for its options.
VENDORS: dict[str, tuple[str, type[VendorOptions]]] = {
    "tensorrt": ("TensorrtExecutionProvider", TensorRtOptions),
    "cuda": ("CUDAExecutionProvider", CudaOptions),
    "coreml": ("CoreMLExecutionProvider", CoreMlOptions),
    "migraphx": ("MIGraphXExecutionProvider", MiGraphXOptions),
    "directml": ("DmlExecutionProvider", DirectMlOptions),
}
