"""What the rules for models do in a worker."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ortkiln.agreement.checking import describe_mismatch
from ortkiln.backends.selection import DRIVERS
from ortkiln.build.steps import PermanentFailure
from ortkiln.engines.engines import DEFAULT_BACKEND, select_engines
from ortkiln.engines.failures import follows_from_model
from ortkiln.errors import Error
from ortkiln.models.model import load_model
from ortkiln.tools.check import check
from ortkiln.tools.compile import compile

Samples = Mapping[str, Any] | Path | None


def compile_model(output: Path, *, model: Path | bytes, backend: str, samples: Samples, **options: Any) -> None:
    with _permanent_failures(backend):
        compile(model, output, backend, sample_inputs=_read_samples(model, samples), **options)


def check_model(output: Path, *, model: Path | bytes, backend: str, samples: Samples, **options: Any) -> None:
    with _permanent_failures(backend):
        report = check(model, _read_samples(model, samples), backend, **options)
    if not report.ok:
        node = f". The first node to diverge is {report.divergence.node}" if report.divergence else ""
        raise Error(describe_mismatch(report) + node)
    outputs = [asdict(result) for result in report.outputs]
    output.write_text(json.dumps({"backend": report.backend, "share": report.plan.share, "outputs": outputs}, indent=2))


def convert_case(output: Path, *, case: Path, **options: Any) -> None:
    from ortkiln.build.conversion import convert

    with _permanent_failures(DEFAULT_BACKEND):
        convert(output, case, select_engines(DEFAULT_BACKEND, options))


@contextmanager
def _permanent_failures(backend: str) -> Iterator[None]:
    """Stamps cover all that our own back ends depend on, but not a vendor's libraries."""
    try:
        yield
    except Error as error:
        if backend not in DRIVERS or not follows_from_model(error):
            raise
        raise PermanentFailure(str(error)) from error


def _read_samples(model: Path | bytes, samples: Samples) -> Mapping[str, Any] | None:
    from ortkiln.build import cases
    from ortkiln.models.input_files import read_archive

    if not isinstance(samples, Path):
        return samples
    if not samples.is_dir():
        return read_archive(samples)
    graph = load_model(model).proto.graph
    return cases.read_inputs(graph, samples) if cases.are_tensors(graph.input) else None
