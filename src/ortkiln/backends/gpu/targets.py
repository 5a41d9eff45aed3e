"""The GPUs that code can be made for, by their `target_arch`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from ortkiln.backends.gpu import matrix_units
from ortkiln.backends.gpu.convention import MOST_ELEMENTS
from ortkiln.backends.gpu.matrix_units import MatrixUnit
from ortkiln.errors import OptionError
from ortkiln.graph.core import DType

# What Vulkan promises, and so what every kernel keeps to.
WORKGROUP_SIZE = 128
SHARED_BYTES = 16384
MOST_WORKGROUPS = 65535  # along one axis
MOST_BINDINGS = 16  # IREE's CUDA and HIP drivers take no more
MOST_READS = MOST_BINDINGS - 2  # beside the result and the table of sizes

# The widths of numbers that a device may lack, as IREE names them.
FEATURES = ("int8", "int16", "int64", "fp16", "fp64")
_PORTABLE = frozenset(FEATURES) - {"fp64"}

_PTX = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89)  # a driver finishes PTX for any later GPU too
_CUDA = (*_PTX, 90, 100, 101, 103, 110, 120, 121)
_HIP = {
    **dict.fromkeys(("gfx908", "gfx90a", "gfx942", "gfx950"), matrix_units.CDNA),
    **dict.fromkeys(f"gfx{number}" for number in (*range(1010, 1014), *range(1030, 1037))),
    **dict.fromkeys((f"gfx{number}" for number in (*range(1100, 1104), 1150, 1151)), matrix_units.RDNA3),
    **dict.fromkeys(("gfx1200", "gfx1201"), matrix_units.RDNA4),
}
# IREE's names for Vulkan devices. Our kernels are the same for all of them.
_VULKAN_FAMILIES = re.compile(
    r"pascal|volta|turing|ampere|ada|sm_\d+|[cr]dna\d|gfx\w+|valhall\d?|adreno|vulkan(-spirv)?"
)


@dataclass(frozen=True)
class GpuTarget:
    driver: str
    name: str
    arch: str  # as the compiler knows it
    features: frozenset[str] = frozenset(FEATURES)
    subgroup_size: int = 32
    matrix_units: Mapping[str, MatrixUnit] = field(default_factory=dict, hash=False)  # by the option `precision`

    @property
    def is_spirv(self) -> bool:
        return self.driver in ("vulkan", "metal")

    @property
    def has_shuffles(self) -> bool:
        """Vulkan promises neither them nor a subgroup's size."""
        return not self.is_spirv

    @property
    def precisions(self) -> tuple[str, ...]:
        return tuple(self.matrix_units)

    def holds(self, dtype: DType) -> bool:
        return dtype.itemsize == 4 or f"{'fp' if dtype.kind == 'f' else 'int'}{8 * dtype.itemsize}" in self.features

    def most_elements(self, dtype: DType) -> int:
        """Of a stored tensor. Vulkan counts a binding's bytes in 32 bits."""
        return min((2**32 - 1) // dtype.itemsize, MOST_ELEMENTS) if self.driver == "vulkan" else MOST_ELEMENTS

    def runs_on(self, device: GpuTarget) -> bool:
        if self.driver == "cuda":
            return int(self.arch.removeprefix("sm_")) <= int(device.arch.removeprefix("sm_"))
        return self.arch == device.arch and self.features <= device.features


def find_target(driver: str, name: str | None) -> GpuTarget:
    """Without a name, the portable target of a driver that has one."""
    if target := parse_target(driver, name or ""):
        return target
    found = f"is {name!r}" if name else f"is needed, as no {driver} device tells its architecture"
    raise OptionError(f"option 'target_arch' {found}; it must be {_DRIVERS[driver][1]}")


def parse_target(driver: str, name: str) -> GpuTarget | None:
    return _DRIVERS[driver][0](name)


def vulkan_name(features: Set[str]) -> str:
    """Such as `portable+fp64`."""
    differences = [feature for feature in FEATURES if (feature in features) != (feature in _PORTABLE)]
    return "portable" + "".join(("+" if feature in features else "-") + feature for feature in differences)


def _cuda(name: str) -> GpuTarget | None:
    found = re.fullmatch(r"sm_?(\d{2,3})[af]?", name)
    if not found or ((number := int(found[1])) not in _CUDA and number < _CUDA[-1]):
        return None
    arch = f"sm_{max(older for older in _PTX if older <= number)}"
    if number < 80:
        return GpuTarget("cuda", f"sm_{number}", arch)
    units = {"fp16": matrix_units.AMPERE, "bf16": matrix_units.AMPERE, "tf32": matrix_units.AMPERE_TF32}
    return GpuTarget("cuda", f"sm_{number}", arch, matrix_units=units)


def _hip(name: str) -> GpuTarget | None:
    name = name.partition(":")[0]  # the code runs with or without features such as `xnack`
    if name not in _HIP:
        return None
    unit = _HIP[name]
    units = dict.fromkeys(("fp16",) if name == "gfx908" else ("fp16", "bf16"), unit) if unit else {}
    lanes = 64 if unit is matrix_units.CDNA else 32
    return GpuTarget("hip", name, name, subgroup_size=lanes, matrix_units=units)


def _vulkan(name: str) -> GpuTarget | None:
    if not name or _VULKAN_FAMILIES.fullmatch(name):
        name = "portable"
    if not re.fullmatch(rf"portable([+-]({'|'.join(FEATURES)}))*", name):
        return None
    features = _PORTABLE.union(re.findall(r"\+(\w+)", name)).difference(re.findall(r"-(\w+)", name))
    return GpuTarget("vulkan", vulkan_name(features), "portable", features)


def _metal(name: str) -> GpuTarget | None:
    return GpuTarget("metal", "apple", "apple", _PORTABLE) if name in ("", "apple", "metal", "portable") else None


_DRIVERS = {
    "cuda": (_cuda, "one of " + ", ".join(f"sm_{number}" for number in _CUDA)),
    "hip": (_hip, "one of " + ", ".join(_HIP)),
    "vulkan": (_vulkan, f"portable, with any of {', '.join(FEATURES)} added or taken away, as in portable+fp64-fp16"),
    "metal": (_metal, "apple"),
}
