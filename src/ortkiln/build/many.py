"""The build that needs no pipeline: many models, each compiled for the same back ends."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ortkiln.build import rules
from ortkiln.build.engine import run
from ortkiln.build.fetching import is_address
from ortkiln.build.report import BuildReport
from ortkiln.build.stamps import stamp_path
from ortkiln.build.steps import Step, absolute, folded
from ortkiln.engines.engines import DEFAULT_BACKEND
from ortkiln.errors import ModelError
from ortkiln.models.model import ModelLike

_DATA_SET = "test_data_set_0"


def compile_many(
    models: ModelLike | Iterable[ModelLike],
    output_dir: str | os.PathLike[str],
    backends: rules.Target | Iterable[rules.Target] = (DEFAULT_BACKEND,),
    *,
    executor: Executor | None = None,
    **options: Any,
) -> BuildReport:
    """Compiles each model, and each `.onnx` file in each folder, to `NAME.BACKEND.onnx`, unless that is up to date.

    A model's failure is reported, not raised. The executor's workers must see the same files as the caller.
    """
    return run(plan_many(models, output_dir, backends, options), output_dir, executor=executor)


def plan_many(
    models: Any,
    output_dir: str | os.PathLike[str],
    backends: rules.Target | Iterable[rules.Target],
    options: Mapping[str, Any],
    convert_tests: bool = False,
) -> list[Step]:
    is_one = isinstance(models, str | bytes | bytearray | memoryview) or not isinstance(models, Iterable)
    found = _find([models] if is_one else models, absolute(output_dir))
    targets = [{"backend": backend} | own for backend, own in rules.parse_targets(backends).values()]
    steps = []
    for entry, name in zip(found, _distinct_names(found), strict=True):
        model, given = entry.model, options
        if is_address(model):  # in a folder of its own, with its external data
            model = rules.fetch(f"downloads/{name}/{entry.parts[-1]}.onnx", model)
        elif isinstance(model, Path) and model.name == "model.onnx" and (model.parent / _DATA_SET).is_dir():
            given = {"sample_inputs": model.parent / _DATA_SET, **options}
            if convert_tests:
                of_provider = {key: value for key, value in options.items() if key != "side_file"}
                steps.append(rules.convert_test_case(f"{name}.test", model.parent, **of_provider))
        steps += rules.compile(f"{name}.onnx", model, targets, **given)
    return steps


@dataclass(frozen=True)
class _Listed:
    model: Any
    parts: tuple[str, ...]  # of its whole path, without the suffix
    shown: int = 1  # how many of the last ones its name has at least


def _find(models: Iterable[Any], root: Path) -> list[_Listed]:
    """A model that is named twice is built once."""
    entries: dict[object, _Listed] = {}
    for position, model in enumerate(models):
        if is_address(model):
            address = urlsplit(model.strip())
            entries.setdefault(address, _Listed(model, _parts([address.netloc, *unquote(address.path).split("/")])))
        elif not isinstance(model, str | os.PathLike):
            entries[position] = _Listed(model, (f"model_{position}",))
        elif (path := absolute(model)).is_dir():
            if not (files := list(_models_in(path, root))):
                raise ModelError(f"there is no .onnx file in {path}")
            for file in files:
                entries.setdefault(file, _Listed(file, _parts(file.parts), len(file.relative_to(path).parts)))
        else:
            entries.setdefault(path, _Listed(path, _parts(path.parts)))
    return list(entries.values())


def _models_in(folder: Path, root: Path) -> Iterator[Path]:
    """Without hidden ones and the build's own outputs."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for file in (Path(parent, name) for name in sorted(files) if re.fullmatch(r"(?is)[^.].*\.onnx", name)):
            if not (file.is_relative_to(root) and stamp_path(root, file.relative_to(root).as_posix()).exists()):
                yield file


def _parts(parts: Sequence[str]) -> tuple[str, ...]:
    """As names that every system allows: `C:\\` becomes `C`."""
    cleaned = [re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", part.rstrip(":/\\")) for part in parts]
    *folders, file = [part for part in cleaned if part.strip(".")] or ["model"]
    return (*folders, re.sub(r"(?i)(?<=.)\.onnx$", "", file))


def _distinct_names(entries: Sequence[_Listed]) -> list[str]:
    """Models whose names collide get as many of their folders as tells them apart, and failing that a number."""
    shown = [entry.shown for entry in entries]
    while True:
        names = ["/".join(entry.parts[-count:]) for entry, count in zip(entries, shown, strict=True)]
        origins = defaultdict(set)
        for name, entry in zip(names, entries, strict=True):
            origins[folded(name)].add(folded("/".join(entry.parts)))
        colliding = (at for at, name in enumerate(names) if len(origins[folded(name)]) > 1)
        longer = [at for at in colliding if shown[at] < len(entries[at].parts)]
        if not longer:
            break
        for at in longer:
            shown[at] += 1
    taken: set[str] = set()
    for at, name in enumerate(names):
        number = 1
        while folded(names[at]) in taken:
            names[at] = f"{name}-{(number := number + 1)}"
        taken.add(folded(names[at]))
    return names
