import numpy as np
import onnxruntime as ort
import pytest

from ortkiln import OptionError
from ortkiln.plans import RuleBug, TooSmall
from ortkiln.provider.request import Request
from provider.support import DECLINED, SUPPORTED, create, parse, session_options


def open_with(options, text=SUPPORTED):
    return ort.InferenceSession(parse(text).SerializeToString(), options, enable_fallback=False)


def test_a_report_tells_only_of_the_session_that_was_asked():
    ours, messages = session_options(), []

    with Request(messages.append).attach(ours) as report:
        open_with(ours)
        open_with(session_options(fallback=True), DECLINED)

    assert ([partition.op_types for partition in report.plan.partitions], report.plan.declined) == (
        [("Relu", "Add")],
        [],
    )
    assert (messages, report.error) == (["Reading 2 nodes", "Compiling partition 1 of 1 (2 nodes)"], None)


def test_a_request_ends_with_its_block():
    with Request().attach(options := session_options(fallback=True)) as report:
        pass

    open_with(options, DECLINED)

    assert report.plan.declined == []


def test_a_report_has_the_providers_error_with_its_type():
    with Request().attach(options := session_options(threads="many")) as report, pytest.raises(Exception, match="many"):
        open_with(options)

    assert isinstance(report.error, OptionError)


def test_a_rule_that_crashes_is_told_from_one_that_declines(monkeypatch, capfd):
    monkeypatch.setattr("ortkiln.operators.tracer.find_rule", lambda node: 1 / 0)

    [decline] = create("g (float[N] x) => (float[N] y) { y = Relu(x) }", fallback=True).plan.declined

    assert isinstance(decline, RuleBug)
    assert "ZeroDivisionError" in capfd.readouterr().err


def test_a_cached_plan_keeps_the_kinds_of_its_declines(monkeypatch, tmp_path):
    monkeypatch.setattr("ortkiln.store.plan_cache._FEWEST_NODES", 0)
    model = parse("g (float[4] x) => (float[4] y) { a = Add(x, w)  y = ai.onnx.ml.Binarizer(a) }", w=np.float32([1]))
    first = create(model, fallback=True, cache_dir=str(tmp_path)).plan
    monkeypatch.delattr("ortkiln.store.plan_cache.plan_graph")

    second = create(model, fallback=True, cache_dir=str(tmp_path)).plan

    assert second.declined == first.declined
    assert [isinstance(decline, TooSmall) for decline in second.declined] == [True, False]
