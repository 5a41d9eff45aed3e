"""Our kernels in ONNX Runtime's own trace."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from compiled_models import compile_to_bytes
from helpers import parse, planned_session
from provider.support import needs_ort, session_options
from server.workloads import COUNTER, count

pytestmark = needs_ort(25, "a plugin has no profiler")


def layers(first="first", second="second"):
    model = parse(
        "g (float[N, 4] x) => (float[N, 4] y) { p = MatMul(x, w)  y = Softmax(p) }", w=np.eye(4, dtype=np.float32)
    )
    model.graph.node[0].name, model.graph.node[1].name = first, second
    return model


@pytest.fixture
def profiled(tmp_path):
    def open_session(model, **provider_options):
        options = session_options(**provider_options)
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
        return planned_session(model, options)

    return open_session


def read_trace(session):
    """Our kernels' events, and those of ONNX Runtime's nodes."""
    events = json.loads(Path(session.end_profiling()).read_text())
    return [[event for event in events if event["cat"] == category] for category in ("Kernel", "Node")]


def kernel_names(session, x):
    session.run(None, {"x": x})
    return [event["name"] for event in read_trace(session)[0]]


def test_each_kernel_has_its_node_s_name_and_lies_within_its_partition(profiled, x):
    session = profiled(layers())
    for _ in range(2):
        session.run(None, {"x": x})

    kernels, partitions = read_trace(session)

    assert [(each["name"], each["args"]["op_name"]) for each in kernels] == 2 * [
        ("first", "MatMul"),
        ("second", "Softmax"),
    ]
    for kernel, outer in zip(kernels, np.repeat(partitions, 2), strict=True):
        assert (kernel["pid"], kernel["tid"]) == (outer["pid"], outer["tid"])
        # Two clocks are compared, and a thread may be held up between reading them.
        assert outer["ts"] - 50_000 <= kernel["ts"] <= outer["ts"] + outer["dur"] + 2


def test_cached_code_is_profiled_under_the_names_of_the_model_at_hand(profiled, x, tmp_path):
    cache, odd = str(tmp_path / "cache"), ["a \"b\" \\ node 'c'\n", "{é: ["]
    planned_session(layers(), session_options(cache_dir=cache))

    for names, shown in [(["first", "second"],) * 2, (odd, ["a %22b%22 %5C node 'c'%0A", "{é: ["])]:
        session = profiled(layers(*names), cache_dir=cache)
        assert session.plan.partitions[0].cached
        assert kernel_names(session, x) == shown


def test_a_compiled_model_keeps_its_names(profiled, x, monkeypatch):
    compiled = compile_to_bytes(layers())
    monkeypatch.delattr("ortkiln.backends.cpu.backend.CpuBackend.build")

    assert kernel_names(profiled(compiled), x) == ["first", "second"]


def test_a_session_sees_neither_another_s_runs_nor_those_after_its_trace(profiled, x):
    session, other = profiled(layers()), planned_session(layers(), session_options())
    with pytest.raises(Exception, match="invalid dimensions"):
        session.run(None, {"x": x.T.copy()})
    other.run(None, {"x": x})

    assert kernel_names(session, x) == ["first", "second"]
    session.run(None, {"x": x})
    assert not sys.modules["ortkiln.provider.hooks"]._traces


def test_the_rest_of_a_long_loop_is_one_event(profiled):
    session = profiled(COUNTER)

    assert count(session, 10**6) == 10**6

    *iterations, rest = read_trace(session)[0]
    assert 10**5 < len(iterations) < 3 * 10**5 and rest["name"] == "Unrecorded" and rest["dur"] > 0
