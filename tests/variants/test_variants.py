"""What `dim_specs` does to a session."""

import numpy as np
import pytest

from compiled_models import compile_to_bytes, embedded_archive, load
from helpers import assert_matches_reference, assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.cpu.executor import ExecutorProgram, _weights_in_use
from ortkiln.native import address_of

W = np.arange(32 * 40, dtype=np.float32).reshape(32, 40) % 5
DENSE = parse("g (float[batch, seq, 32] x) => (float[batch, seq, 40] y) { y = MatMul(x, w) }", w=W)


@pytest.fixture(autouse=True)
def _needs_the_compiler(request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")


@pytest.fixture
def programs(monkeypatch):
    """The programs that are loaded. In a session with a timeline, each has the shapes of its runs' results."""
    loaded = []

    class Watched(ExecutorProgram):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.runs = []
            loaded.append(self)

        def record(self, *arguments):
            recording = super().record(*arguments)
            self.runs += [kernel.shape for kernel in recording.to_invocation().kernels()[-1:]]
            return recording

    monkeypatch.setattr("ortkiln.backends.cpu.executor.ExecutorProgram", Watched)
    return loaded


def test_the_first_match_wins_and_the_generic_program_serves_the_rest(rng, programs):
    session = our_session(DENSE, dim_specs="batch(1,1), seq(64,64); seq(16,64,16);", timeline=[])

    for shape in [(1, 64), (2, 64), (1, 16), (1, 17), (1, 80), (1, 0)]:
        feed = {"x": normal(rng, *shape, 32).round()}
        assert_same(session.run(None, feed), cpu_session(DENSE).run(None, feed))

    served = [[shape[:2] for shape in program.runs] for program in programs]
    assert served == [[(1, 64)], [(2, 64), (1, 16)], [(1, 17), (1, 80)]]


def test_variants_share_one_copy_of_the_weights(programs):
    specs = "batch(1,1), seq(64,64); seq(16,64,16)"

    load(DENSE, dim_specs=specs)
    [[stored]] = embedded_archive(compile_to_bytes(DENSE, dim_specs=specs)).content["code"]["programs"].values()

    weights = (array for program in programs for array in _weights_in_use[address_of(program.handle)])
    large = [array for array in weights if array.nbytes >= W.nbytes]
    assert len(large) == len(stored["variants"]) == 3
    assert len({array.ctypes.data for array in large}) == len(stored["packer"]["outputs"]) == 1


def test_a_variant_that_cannot_be_built_costs_a_warning(rng, capfd):
    model = parse("g (float[n] x) => (float[2] y) { y = Reshape(x, s) }", s=[2])

    assert load(model, dim_specs="n(3,3)").run(None, {"x": np.float32([1, 2])})[0].tolist() == [1, 2]
    assert "could not compile the variant 'n(3,3,1)'" in capfd.readouterr().err


def test_a_partition_behind_a_cpu_node_is_specialised_too(programs):
    model = parse("g (float[n, 32] x) => (float[n, 40] y) { b = ai.onnx.ml.Binarizer(x)  y = MatMul(b, w) }", w=W)
    model.opset_import.add(domain="ai.onnx.ml", version=3)

    session = our_session(model, dim_specs="n(4,4)", fallback=True, timeline=[])
    session.run(None, {"x": np.ones((4, 32), "f")})

    assert [len(program.runs) for program in programs] == [1, 0]


@pytest.mark.parametrize("make", [load, compile_to_bytes])
def test_what_can_have_no_effect_gives_a_warning_and_no_program(monkeypatch, capfd, make):
    built, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda self, program: built.append(program) or build(self, program))

    make(DENSE, dim_specs="Batch(1,1); seq(5,7,4)")

    warnings = capfd.readouterr().err
    assert warnings.count("ignores 'Batch' in dim_specs") == 1
    assert "named dimensions are: 'batch', 'seq'" in warnings
    assert "ignores the variant 'seq(5,7,4)'" in warnings
    assert len(built) == 1


def test_the_warning_lists_the_main_graph_s_names(capfd):
    model = parse(
        """g (bool c, float[rows] x) => (float[rows] y) { y = If(c) <
            then_branch = t () => (float[?] a) { a = Neg(x) }, else_branch = e () => (float[?] b) { b = Abs(x) }> }"""
    )

    compile_to_bytes(model, dim_specs="other(1,1)")

    assert capfd.readouterr().err.strip().removesuffix("\x1b[m").endswith("named dimensions are: 'rows'")


def test_a_syntax_error_ends_the_session_and_shows_its_position():
    with pytest.raises(Exception, match="at position 14: expected ','"):
        load(DENSE, dim_specs="a(1,1), seq(4)")


@pytest.mark.parametrize(
    ("first", "second"),
    [(["?", "?"], ["?", "?"]), (["size", "size"], ["a", "b"]), (["None", "a"], ["None", "b"]), (["-1", 3], ["-1", 5])],
)
def test_sizes_that_only_seem_alike_by_name_need_no_second_program(first, second, rng, monkeypatch):
    model = parse("g (float[a, b] x, float[c, d] z) => (float[?, ?] y, float[?, ?] w) { y = Exp(x)  w = Neg(z) }")
    for value, sizes in zip(model.graph.input, (first, second), strict=True):
        for axis, size in zip(value.type.tensor_type.shape.dim, sizes, strict=True):
            setattr(axis, "dim_param" if isinstance(size, str) else "dim_value", size)
    monkeypatch.setattr("ortkiln.runtime.general.build_variant", None)

    assert_matches_reference(model, x=normal(rng, 2, 3), z=normal(rng, 4, 5))
