"""Control flow, whose bodies ONNX Runtime offers one by one before their holders."""

import numpy as np
import pytest

from helpers import assert_matches_reference, assert_same, cpu_session, declines, normal, our_session, parse
from limits.long_models import EYE, ONES, branches
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.errors import CompileError
from ortkiln.operators.tracer import MAX_NESTING
from provider.support import needs_ort

CHOICE = """y = If(c) <
    then_branch = yes () => (float[n, 8] p) {{ p = MatMul(x, w) }},
    else_branch = no () => (float[n, 8] q) {{ q = {otherwise}(x) }}>"""
needs_outer_values = needs_ort(27, "a fused node lacks the outer values of its bodies")


def choice(otherwise):
    return parse(f"g (float[n, 8] x, bool c) => (float[n, 8] y) {{ {CHOICE.format(otherwise=otherwise)} }}", w=2 * EYE)


@pytest.fixture
def builds(monkeypatch):
    programs, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda self, program: programs.append(program) or build(self, program))
    return programs


@needs_outer_values
def test_bodies_are_compiled_only_with_their_holders(builds, rng):
    plan = assert_matches_reference(branches(12), x=normal(rng, 3, 8))

    assert len(builds) == len(plan.partitions) == 1


def test_a_body_is_compiled_before_any_run_if_its_holder_is_declined(builds, rng):
    session, feeds = our_session(choice(ONES), fallback=True), {"x": normal(rng, 3, 8), "c": np.array(True)}

    assert [(each.op_types, each.variants) for each in session.plan.partitions] == [(("MatMul",), 1)]
    assert_same(session.run(None, feeds), [2 * feeds["x"]])
    assert len(builds) == 1


def test_such_a_body_still_runs_if_it_does_not_compile(monkeypatch, rng):
    def refuse(self, program):
        raise CompileError("refused")

    monkeypatch.setattr(CpuBackend, "build", refuse)

    plan = assert_matches_reference(choice(ONES), x=normal(rng, 3, 8), c=np.array(True), options={"fallback": True})

    assert plan.share == 0
    assert [each.op_type for each in plan.declined if "refused" in each.reason] == ["MatMul"]


def test_bodies_past_the_limit_stay_on_the_cpu_provider(monkeypatch):
    monkeypatch.setattr("ortkiln.provider.provider._MOST_IN_BODIES", 0)

    assert "earlier bodies" in declines(choice(ONES))["MatMul"]


@needs_outer_values
def test_nesting_past_the_limit_is_declined():
    text = "y0 = Neg(x)"
    for depth in range(MAX_NESTING + 1):
        text = f"""y{depth + 1} = If(c) <
            then_branch = t{depth} () => (float[2] y{depth}) {{ {text} }},
            else_branch = e{depth} () => (float[2] z{depth}) {{ z{depth} = Abs(x) }}>"""
    model = parse(f"g (float[2] x, bool c) => (float[2] y{MAX_NESTING + 1}) {{ {text} }}")

    plan = assert_matches_reference(model, x=np.float32([1, 2]), c=np.array(True), options={"fallback": True})

    assert f"nested more than {MAX_NESTING} deep" in plan.declined[0].reason


def test_control_flow_may_stand_in_the_body_of_a_sequence_map(rng, tmp_path):
    """Once it has optimized such a body, ONNX Runtime copies it as it then stands, with any fused nodes."""
    model = parse(
        f"""g (seq(float[n, 8]) xs, bool c) => (seq(float[n, 8]) zs) {{
            zs = SequenceMap(xs) <body = each (float[n, 8] x) => (float[n, 8] z) {{
                {CHOICE.format(otherwise="Neg")}
                folded = Neg(w)
                z = MatMul(y, folded)
            }}>
        }}""",
        w=2 * EYE,
    )
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    feeds = {"xs": [normal(rng, 3, 8), normal(rng, 2, 8)], "c": np.array(True)}

    session = our_session(path, fallback=True, optimize=True)

    assert any("MatMul" in partition.op_types for partition in session.plan.partitions)
    assert_same(*session.run(None, feeds), *cpu_session(model).run(None, feeds))
