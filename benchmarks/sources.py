"""Where a model's file comes from. Each source fetches or makes it on first use, and keeps it."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import platformdirs
import pooch
from huggingface_hub import hf_hub_download

from benchmarks.feeds import Feeds

CACHE = platformdirs.user_cache_path("ortkiln-workloads")


class Source(Protocol):
    def path(self) -> Path: ...


@dataclass(frozen=True)
class Published:
    """An ONNX file on the Hugging Face Hub."""

    repo: str
    file: str

    def path(self) -> Path:
        return Path(hf_hub_download(self.repo, self.file))


@dataclass(frozen=True)
class Packaged:
    """A file in its maker's package for PyPI or npm, which is downloaded and not installed."""

    url: str
    sha256: str
    file: str

    def path(self) -> Path:
        unpack = pooch.Unzip if self.url.endswith(".whl") else pooch.Untar
        (path,) = pooch.retrieve(self.url, self.sha256, path=CACHE, processor=unpack([self.file]))
        return Path(path)


@dataclass(frozen=True)
class Exported:
    """A PyTorch model on the Hugging Face Hub."""

    repo: str
    exporter: str  # a function of benchmarks.export, by name because importing that module needs PyTorch
    example: Callable[[], Feeds] = dict

    def path(self) -> Path:
        return _made(self.repo, lambda path: _from_export(self.exporter)(self.repo, self.example(), path))


@dataclass(frozen=True)
class Seeded:
    """A network of benchmarks.networks, with seeded weights."""

    network: str
    example: Callable[[], Feeds]

    def path(self) -> Path:
        return _made(f"seeded/{self.network}", lambda path: _from_export("seeded")(self.network, self.example(), path))


@dataclass(frozen=True)
class Converted:
    """Another model, after one of ONNX Runtime's own tools."""

    name: str
    original: Source
    convert: Callable[[Path, Path], None]

    def path(self) -> Path:
        return _made(f"converted/{self.name}", lambda path: self.convert(self.original.path(), path))


def _from_export(function: str) -> Callable[[str, Feeds, Path], None]:
    return getattr(importlib.import_module("benchmarks.export"), function)  # type: ignore[no-any-return]


def _made(name: str, write: Callable[[Path], None]) -> Path:
    """The folder appears whole or not at all, so an interrupted export is done again."""
    folder = CACHE / name.replace("/", "--")
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            staged = Path(scratch, "model")
            staged.mkdir()
            write(staged / "model.onnx")
            staged.rename(folder)
    return folder / "model.onnx"
