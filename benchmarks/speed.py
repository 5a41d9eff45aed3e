"""Times a workload on every engine in the same rounds, and checks their outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.openvino_peer import OpenVino, Unavailable
from benchmarks.results import OPENVINO, OPENVINO_BF16, ORT, OURS, OURS_BF16, Row
from benchmarks.workloads import Workload
from ortkiln.agreement.comparison import TOLERANCES, Tolerance, compare
from ortkiln.engines.engines import Engines
from ortkiln.engines.runner import SessionRunner
from ortkiln.engines.timing import time_rounds
from ortkiln.models.model import Model
from ortkiln.models.values import Values
from ortkiln.targets import Dot, find_target

_MOST_EXTRA_DISTANCE = 1.5  # of a quantized model from the unquantized computation, over the CPU provider's own


def measure_speed(workload: Workload, engines: Engines, rounds: int, *, openvino: bool) -> Iterator[tuple[str, Row]]:
    """For each case, every engine's seconds in each round and its error, or the reason why it has none."""
    model = Model(workload.source.path())
    reference, ours = engines.reference(model), engines.ours(model)
    exact = engines.reference(workload.unquantized(model)) if workload.unquantized else reference
    runners: dict[str, SessionRunner | OpenVino] = {ORT: reference, OURS: ours}
    isa = find_target(engines.options.get("target_cpu", "host")).isa
    bf16 = bool(workload.bf16 and isa and Dot.BFLOAT16 in isa.dots)
    if bf16:
        runners[OURS_BF16] = replace(engines, options={**engines.options, "precision": "bf16"}).ours(model)
    unloaded = {}
    for engine, precision, wanted in [(OPENVINO, "f32", openvino), (OPENVINO_BF16, "bf16", openvino and bf16)]:
        try:
            if wanted:
                runners[engine] = OpenVino(workload.source.path(), engines.threads, precision)
        except Unavailable as reason:
            unloaded[engine] = str(reason)

    for case, make_feeds in workload.cases.items():
        feeds, missing, errors, wrong = make_feeds(), dict(unloaded), {}, []
        expected = exact.run(feeds)
        for engine, runner in runners.items():
            if engine in (OURS_BF16, OPENVINO_BF16) and case != workload.main_case:
                continue
            try:
                actual = runner.run(feeds)
            except Unavailable as reason:
                missing[engine] = str(reason)
                continue
            errors[engine] = largest_error(actual, expected)
            if engine == OURS and exact is reference:
                tolerance = Tolerance(TOLERANCES["bfloat16"] if engines.options.get("precision") == "bf16" else 0)
                if any(compare(name, actual[name], value, tolerance).problem for name, value in expected.items()):
                    wrong.append(OURS)
        if exact is not reference and errors[OURS] > _MOST_EXTRA_DISTANCE * errors[ORT]:
            wrong.append(OURS)
        if errors.get(OURS_BF16, 0) > max(TOLERANCES["bfloat16"], errors.get(OPENVINO_BF16, 0)):
            wrong.append(OURS_BF16)
        times = time_rounds([runners[engine].bind(feeds) for engine in errors], rounds)
        seconds = dict(zip(errors, times, strict=True))
        yield case, {"seconds": seconds, "errors": errors, "missing": missing, "wrong": wrong, "share": ours.plan.share}


def largest_error(ours: Values, reference: Values) -> float:
    return max((compare(name, ours[name], value, Tolerance()).error for name, value in reference.items()), default=0.0)
