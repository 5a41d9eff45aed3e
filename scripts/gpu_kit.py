"""Writes a kit that checks and times ortkiln on a Linux machine with an NVIDIA GPU, no network and no IREE compiler.

That machine needs Python, ONNX Runtime, onnx, NumPy, PyTorch and transformers. There, `FOLDER/run OUT` writes
OUT/results.json.
"""

import argparse
import hashlib
import json
import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

import ortkiln
from ortkiln.engines.engines import select_engines
from ortkiln.models.model import ModelLike, load_model
from ortkiln.tools.compile import compile_model

ROOT = Path(__file__).resolve().parent.parent
FILES = ROOT / "scripts" / "gpu_kit_files"
sys.path += [str(FILES), str(ROOT / "tests")]

from networks import NETWORKS  # noqa: E402

MOST_BYTES = 56 * 2**20
# Of the install without the compiler: the machine has the first three, and only the command needs the others.
NOT_SHIPPED = {"numpy", "onnx", "onnxruntime", "rich", "typer"}

Engines = Mapping[str, tuple[str, Mapping[str, str]]]  # by name, a back end and its options


def list_engines(target_arch: str, target_cpu: str) -> Engines:
    return {
        "cuda": ("iree-cuda", {"target_arch": target_arch}),
        "cuda-fp16": ("iree-cuda", {"target_arch": target_arch, "precision": "fp16"}),
        "vulkan": ("iree-vulkan", {"target_arch": "portable+fp64"}),
        "cpu": ("iree-cpu", {"target_cpu": target_cpu}),
    }


def store(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(data, preset=1))


def store_compiled(model: ModelLike, folder: Path, engines: Engines) -> dict[str, str]:
    """Returns why each engine that cannot take the whole model cannot."""
    refusals = {}
    for name, (backend, options) in engines.items():
        whole = replace(select_engines(backend, options), config={"session.disable_cpu_ep_fallback": "1"})
        with tempfile.TemporaryDirectory() as scratch:
            try:
                report = compile_model(
                    load_model(model), Path(scratch, "m.onnx"), whole, overwrite=False, side_file=False
                )
                store(folder / f"{name}.onnx.xz", report.output.read_bytes())
            except ortkiln.Error as error:
                refusals[name] = str(error)
    return refusals


def add_network(kit: Path, name: str, source: Path, engines: Engines) -> dict[str, str]:
    store(kit / "networks" / name / "source.onnx.xz", source.read_bytes())
    return store_compiled(source, kit / "networks" / name, engines)


def add_case(kit: Path, name: str, case, engines: Engines) -> dict[str, str]:
    (folder := kit / "cases" / name).mkdir(parents=True)
    np.savez_compressed(folder / "inputs.npz", **case.feed)
    np.savez_compressed(folder / "expected.npz", *case.expected, tolerance=[case.rtol, case.atol])
    return store_compiled(case.model, folder, engines)


def sample_cases(count: int) -> Iterator[tuple[str, object]]:
    """Evenly spread over those that run whole on a CPU, and whose values NumPy can save."""
    from node_suite import load_cases, read_list

    def is_plain(case) -> bool:
        values = *case.feed.values(), *case.expected
        return all(isinstance(value, np.ndarray) and value.dtype.char in "?bBhHiIlLqQefd" for value in values)

    whole = read_list()
    cases = [(name, case) for name, case in load_cases(1).items() if name in whole and is_plain(case)]
    count = min(count, len(cases))
    for name, case in (cases[at * len(cases) // count] for at in range(count)):
        yield name, case.with_initializers()


def export_network(name: str, python: str) -> Path:
    """Exporting is slow, so its result is kept."""
    digest = hashlib.sha256((FILES / "networks.py").read_bytes()).hexdigest()[:12]
    path = platformdirs.user_cache_path("ortkiln-workloads") / f"gpu-kit-{digest}" / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}.onnx")
        command = [python, FILES / "networks.py", name, draft]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=subprocess.DEVNULL)
        draft.replace(path)
    return path


def add_programs(kit: Path, engines: Engines, refusals: Mapping[str, Mapping[str, str]]) -> None:
    """The very copy of ortkiln that has compiled the models. An editable install has it in two folders."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(FILES, kit, ignore=ignore, dirs_exist_ok=True)
    for folder in ortkiln.__path__:
        shutil.copytree(folder, kit / "ortkiln", ignore=ignore, dirs_exist_ok=True)
    refused = {name: reasons for name, reasons in refusals.items() if reasons}
    (kit / "contents.json").write_text(json.dumps({"engines": engines, "not_compiled": refused}, indent=1))


def add_wheels(kit: Path, python_version: str) -> None:
    group = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["runtime"]
    names = {re.match(r"[\w-]+", requirement)[0] for requirement in group} - NOT_SHIPPED | {"pycparser"}
    platforms = [f"--platform=manylinux{age}_{os.uname().machine}" for age in ("2014", "_2_17", "_2_27", "_2_28")]
    flags = ["--quiet", "--no-deps", f"--python-version={python_version}", *platforms, f"--dest={kit / 'wheels'}"]
    pinned = [f"{name}=={version(name)}" for name in sorted(names)]
    subprocess.run([sys.executable, "-m", "pip", "download", *flags, *pinned], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", type=Path, help="new or empty")
    parser.add_argument("--python-version", default="3.12", help="on the other machine")
    parser.add_argument("--target-arch", default="sm_80", help="its GPU, or an older one")
    parser.add_argument("--target-cpu", default="x86-64-v4,x86-64-v3", help="its processor")
    parser.add_argument("--export-with", default=sys.executable, metavar="PYTHON", help="has the group `export`")
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--cases", type=int, default=60, metavar="N", help="of ONNX's node suite")
    arguments = parser.parse_args()
    kit, engines = arguments.folder.expanduser(), list_engines(arguments.target_arch, arguments.target_cpu)
    if kit.exists() and (kit.is_file() or any(kit.iterdir())):
        parser.error(f"{kit} is not an empty folder")
    try:
        for backend, options in engines.values():
            select_engines(backend, options)
    except ortkiln.Error as error:
        parser.error(str(error))
    os.environ["VK_DRIVER_FILES"] = os.devnull  # or compiling would check each model on a software rasteriser

    add_wheels(kit, arguments.python_version)
    refusals = {}
    for name in arguments.networks:
        print(f"Compiling {name}", flush=True)
        refusals[name] = add_network(kit, name, export_network(name, arguments.export_with), engines)
    print(f"Compiling {arguments.cases} node cases", flush=True)
    for name, case in sample_cases(arguments.cases):
        refusals[name] = add_case(kit, name, case, {key: engines[key] for key in ("cuda", "vulkan")})
    add_programs(kit, engines, refusals)

    for name, reasons in refusals.items():
        for engine, reason in reasons.items():
            print(f"Left out {name} on {engine}: {reason}")
    size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
    print(f"Wrote {size / 2**20:.1f} MiB. On the other machine: {kit / 'run'} OUT")
    if size > MOST_BYTES:
        sys.exit(f"error: that is more than {MOST_BYTES >> 20} MiB")


if __name__ == "__main__":
    main()
