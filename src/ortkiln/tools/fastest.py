"""Finds the back end that runs a model fastest on this machine."""

from __future__ import annotations

import platform
import statistics
from collections.abc import Sequence
from dataclasses import replace

import onnxruntime as ort

from ortkiln.agreement.checking import Checker, describe_mismatch
from ortkiln.artifacts.archive import Archive, digest, digest_file
from ortkiln.artifacts.cache import Cache, make_key
from ortkiln.backends.gpu.discovery import all_gpus
from ortkiln.cores import usable_cores
from ortkiln.declarations import Affects, spell_options
from ortkiln.engines.defaults import default_backends
from ortkiln.engines.engines import Engines
from ortkiln.engines.names import CPU, FASTEST, Selection, compiled_for
from ortkiln.engines.runner import FallbackEvent
from ortkiln.engines.timing import time_rounds
from ortkiln.errors import BackendUnavailable, CompileError, InputError, ModelError, OptionError
from ortkiln.models.model import Model
from ortkiln.options import parse_options
from ortkiln.targets import find_target

_ROUNDS = 3


def resolve_fastest(engines: Engines, model: Model) -> Engines:
    """Puts the winner of a race on the sample inputs in the place of `fastest`. A compiled model has its back end."""
    if engines.selection.names != (FASTEST,):
        return engines
    return replace(engines, selection=Selection() if compiled_for(model) else _choose(engines, model))


def _choose(engines: Engines, model: Model) -> Selection:
    """The outcome is kept in the cache."""
    candidates = default_backends(iree_gpus=True)
    # Without a cache that can be written, the sessions warn already.
    cache, key = Cache(parse_options(engines.options), lambda warning: None), _key(engines, model, candidates)
    if (entry := cache.read(key)) is None:
        engines = replace(engines, profile_prefix=None)
        try:
            checker = Checker(model, engines.sample_inputs, {}, engines)
        except ModelError:  # Without the CPU provider, nothing tells which answers are right.
            return Selection()
        cache.write(key, entry := Archive(_race(checker, engines, candidates), []))
    winner, losers = entry.content
    return Selection(tuple(dict.fromkeys([winner, CPU])), passed_over=tuple(FallbackEvent(*each) for each in losers))


def _race(checker: Checker, engines: Engines, candidates: Sequence[str]) -> tuple[str, list[tuple[str, str]]]:
    runs, losers = {}, []
    for backend in candidates:
        try:
            runner = replace(engines, selection=Selection((backend,))).ours(checker.model, quiet=True, enforce=True)
            report = None if backend == CPU else checker.check(runner, locate=False)
        except (BackendUnavailable, CompileError, InputError, OptionError) as error:
            losers.append((backend, str(error)))
            continue
        if report is None or report.ok or report.is_vacuous:
            runs[backend] = runner.bind(checker.feeds)
        else:
            losers.append((backend, describe_mismatch(report)))
    if len(runs) == 1:
        return CPU, losers

    engines.progress(f"Timing {', '.join(runs)}")
    seconds = dict(zip(runs, map(statistics.median, time_rounds(list(runs.values()), _ROUNDS)), strict=True))
    winner, *slower = sorted(seconds, key=seconds.__getitem__)
    for backend in slower:
        losers.append((backend, f"it takes {seconds[backend] * 1e3:.3g} ms, and {winner} {seconds[winner] * 1e3:.3g}"))
    return winner, losers


def _key(engines: Engines, model: Model, candidates: Sequence[str]) -> str:
    machine = (platform.node(), find_target("host").name, usable_cores(), all_gpus(), ort.__version__, candidates)
    options = spell_options(parse_options(engines.options), Affects.ANSWERS, Affects.CODE)
    settings = (engines.threads, engines.common, options, sorted(engines.vendors.items()))
    samples = sorted((name, getattr(value, "shape", value)) for name, value in engines.sample_inputs.items())
    # Without external data, whose values do not change the speed.
    contents = digest([model.source]) if isinstance(model.source, bytes) else digest_file(model.source)
    parts = {"fastest for": contents.hex(), "machine": machine, "settings": settings, "sizes": samples}
    return make_key({name: str(part) for name, part in parts.items()})
