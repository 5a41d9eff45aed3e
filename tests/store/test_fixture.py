"""What a release has written, every later one must open."""

import json

import numpy as np
import onnx
import pytest

from compiled_models import load
from format_fixture import CONVENTION, MODEL, SOURCE, compile_source, describe_convention
from helpers import assert_same, cpu_session, normal
from provider.support import needs_ort


def read_fixture():
    """ONNX Runtime stamps what it writes with its own newest IR version, which older releases refuse."""
    model = onnx.load(MODEL)
    model.ir_version = SOURCE.ir_version
    return model


@pytest.mark.parametrize("load_compiled", ["own", 1, 0])
@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_first_release_s_model_opens_whole(rng, remove_compiler, has_compiler, load_compiled):
    if not has_compiler:
        remove_compiler()

    session = load(read_fixture(), load_compiled=load_compiled, fallback=not has_compiler)

    assert (len(session.plan.partitions), session.plan.share) == ((1, 1) if has_compiler else (0, 0))
    for rows, whole in [([2, 0, -1], True), ([1, 1], False)]:
        feed = {"x": normal(rng, 3, 9), "rows": np.array(rows), "whole": np.array(whole)}
        assert_same(session.run(None, feed), cpu_session(SOURCE).run(None, feed))
    with pytest.raises(Exception, match="'pick'"):
        session.run(None, feed | {"rows": np.array([3])})


def test_its_code_is_never_run_for_it_can_be_wrong(remove_compiler):
    remove_compiler()

    with pytest.raises(Exception, match="its code is of version 1"):
        load(read_fixture(), load_compiled=1)


def test_its_warning_says_that_trust_is_no_remedy(remove_compiler, capfd):
    remove_compiler()

    load(read_fixture(), fallback=True)

    assert "never runs, even if trusted: compile the source again" in capfd.readouterr().err


@needs_ort(27, "a node whose body reads outer values is declined")
def test_the_convention_does_not_change_without_its_version():
    recorded, now = json.loads(CONVENTION.read_text()), describe_convention(compile_source())

    advice = "stored code would be misread: raise KILN_CODE_VERSION, then run tests/format_fixture.py"
    assert {name: now.get(name) for name in recorded} == recorded, advice
