"""The rules. Each returns a `Step`, or inside an `iree.build` entry point one of that package's files."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import PurePath
from typing import Any, TypeAlias

import onnxruntime as ort

import ortkiln
from ortkiln.artifacts.cache import make_key
from ortkiln.build import actions, fetching
from ortkiln.build.steps import Step, absolute, output_name
from ortkiln.cores import usable_cores
from ortkiln.declarations import as_text, parse_named, spell_options
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.engines.names import is_library, parse_backend, split_backends
from ortkiln.errors import OptionError
from ortkiln.fleet import find_targets
from ortkiln.models.model import load_model
from ortkiln.options import parse_options
from ortkiln.parsers import parse_switch

Name: TypeAlias = str | os.PathLike[str]
Target: TypeAlias = str | os.PathLike[str] | Mapping[str, object]


def rule(function: Callable[..., object]) -> Callable[..., Any]:
    """Makes a rule of `function(output, *inputs, **arguments)`, which writes a file or a folder at `output`.

    The rule takes the output's name in place of its path. Its other positional arguments are inputs: paths or steps.
    So is any keyword argument that is a `Path` or a step.
    """

    @functools.wraps(function)
    def declare(name: Name, /, *inputs: Any, **arguments: Any) -> Any:
        try:
            inspect.signature(function).bind(name, *inputs, **arguments)
        except TypeError as error:
            raise OptionError(f"the arguments of the step {os.fspath(name)!r} do not fit its rule: {error}") from None
        keywords = {key: _argument(key, value) for key, value in arguments.items()}
        return _declare(Step(output_name(name), function, tuple(map(_input, inputs)), keywords))

    return declare


def fetch(name: Name, url: str, *, sha256: str | None = None, data_sha256: Mapping[str, str] | None = None) -> Any:
    """Downloads a URL or `hf://OWNER/REPO[@REVISION]/FILE`, and fails unless it has the checksum, if one is given.

    A model's external data comes with it; `data_sha256` has the checksums of those files, by their names in the model.
    """
    keywords = {
        "url": fetching.parse_address(url),
        "sha256": None if sha256 is None else fetching.parse_checksum(sha256),
        "data_sha256": {output_name(file): fetching.parse_checksum(text) for file, text in (data_sha256 or {}).items()},
    }
    return _declare(Step(output_name(name), fetching.download, keywords=keywords))


def compile(
    name: Name,
    model: Any,
    targets: Target | Iterable[Target] = DEFAULT_BACKEND,
    *,
    sample_inputs: Any = None,
    **options: object,
) -> list[Any]:
    """One step for each target, which writes `NAME.TARGET.onnx` as `ortkiln.compile` does.

    A target is a back end, or a mapping of `backend` and options of its own, whose values become part of the name.
    """
    stem, source, steps = re.sub(r"(?i)\.onnx$", "", output_name(name)), _model(model), []
    for label, (backend, own) in parse_targets(targets).items():
        given = options | own
        side_file = parse_named("option 'side_file'", parse_switch, as_text(given.pop("side_file", None) or False))
        keywords = {"model": source, "backend": backend, "samples": _samples(sample_inputs), "side_file": side_file}
        steps.append(_model_step(f"{stem}.{label}.onnx", actions.compile_model, keywords, backend, given))
    return [_declare(step, is_binary=True) for step in steps]


def check(name: Name, model: Any, inputs: Any = None, backend: str = DEFAULT_BACKEND, **options: object) -> Any:
    """Compares a model's outputs with the CPU provider's, and writes their errors as JSON. Fails if they differ."""
    backend = _backend_name(backend)
    keywords = {"model": _model(model), "backend": backend, "samples": _samples(inputs)}
    return _declare(_model_step(name, actions.check_model, keywords, backend, options))


def convert_test_case(name: Name, case: Any, **options: object) -> Any:
    """Turns an ONNX test case's folder into one in which `iree-run-module --flagfile=run.flags` runs the case."""
    options = {"threads": usable_cores()} | options  # The program is compiled for a number.
    step = _model_step(name, actions.convert_case, {"case": _input(case)}, DEFAULT_BACKEND, options)
    return _declare(step, is_binary=True)


def parse_targets(targets: Target | Iterable[Target]) -> dict[str, tuple[str, dict[str, object]]]:
    """Each target's back end and own options, by the label that goes into file names."""
    parsed: dict[str, tuple[str, dict[str, object]]] = {}
    is_one = isinstance(targets, str | Mapping) or not isinstance(targets, Iterable)
    for target in split_backends(targets if is_one else [*targets]):  # type: ignore[misc]
        own: dict[str, Any] = dict(target) if isinstance(target, Mapping) else {"backend": target}
        backend = _backend_name(own.pop("backend", DEFAULT_BACKEND))
        words = [PurePath(backend).stem if is_library(backend) else backend, *map(str, own.values())]
        label = ".".join(re.sub(r"[^\w-]+", "_", word).strip("_") for word in words)
        if parsed.setdefault(label, (backend, own)) != (backend, own):
            raise OptionError(f"two targets would both be called {label!r}; compile them under different names")
    if not parsed:
        raise OptionError("the list of back ends is empty")
    return parsed


def _backend_name(backend: Any) -> str:
    """In its usual spelling. A list that is tried in order has commas."""
    return ",".join(parse_backend(backend).names) or DEFAULT_BACKEND


def _model_step(
    name: Name, action: Callable[..., None], keywords: dict[str, Any], backend: str, options: Mapping[str, object]
) -> Step:
    """Its options are spelled in one way, with absolute paths, as a worker may have another working directory."""
    engines = select_engines(backend, options)
    parsed = parse_options(engines.options)
    texts = {key: text for key, text in spell_options(parsed).items() if key in engines.options}
    given = {**texts, **parsed.input_files, **vars(engines.common), **engines.vendors}
    targets = (target.name for target in find_targets(parsed.target_cpu))
    return Step(output_name(name), action, (), keywords | given, (_toolchain(), *targets))


@functools.cache
def _toolchain() -> str:
    versions = {name: metadata.version(name) for name in ("iree-base-compiler", "iree-base-runtime")}
    return make_key(versions | {"ortkiln": ortkiln.__version__, "ort": ort.__version__})


def _pipeline() -> Any:
    """The adapter, while an `iree.build` entry point is being called."""
    if "iree.build" not in sys.modules:
        return None
    from ortkiln.build import iree_adapter

    return iree_adapter if iree_adapter.is_active() else None


def _declare(step: Step, is_binary: bool = False) -> Any:
    return adapter.declare(step, is_binary) if (adapter := _pipeline()) else step


def _is_output(value: object) -> bool:
    return isinstance(value, Step) or ((adapter := _pipeline()) and isinstance(value, adapter.BuildFile))


def _input(source: Any) -> Any:
    if _is_output(source):
        return source
    if fetching.is_address(source):
        raise OptionError(f"an input is a path or a step; give {source!r} to fetch first")
    if isinstance(source, str) and (adapter := _pipeline()) and (file := adapter.find_file(source)):
        return file
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"an input is a path or a step, not {type(source).__name__}")
    return absolute(source)


def _argument(key: str, value: Any) -> Any:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | set) else ()
    if any(map(_is_output, items)):
        raise OptionError(f"the argument {key!r} holds steps; pass each as an argument of its own")
    return absolute(value) if isinstance(value, os.PathLike) else value


def _model(model: Any) -> Any:
    is_in_memory = isinstance(model, bytes | bytearray | memoryview) or hasattr(model, "SerializeToString")
    return load_model(model).source if is_in_memory else _input(model)


def _samples(samples: Any) -> Any:
    """Arrays by name, an .npz file, or a test case's data set."""
    return dict(samples) if isinstance(samples, Mapping) else None if samples is None else _input(samples)
