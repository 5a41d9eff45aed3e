from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx
import pytest

import ortkiln
from ortkiln.engines.engines import Engines
from ortkiln.models.input_files import read_archive
from ortkiln.models.model import load_model, nested_graphs


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "ai.onnx.ml" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain():
    return parse(
        """g (float[N, 32] x) => (float[N, 32] y) {
            a = Neg(x)  b = Tanh(a)  t = Transpose(w)  c = MatMul(b, t)  d = Sigmoid(c)  e = Add(d, a)  y = Abs(e)
        }""",
        w=normal(32, 32),
    )


def swap(old, new):
    def edit(graph):
        for node in graph.node:
            if node.op_type == old:
                node.op_type = new

    return edit


@pytest.fixture
def sabotage(monkeypatch):
    """Stands in a back end with a known fault: the CPU provider, on a copy of each model that `edit` has changed."""

    def install(edit: Callable[[onnx.GraphProto], None]) -> None:
        def ours(engines, model, **_):
            proto = model.with_weights()
            edit(proto.graph)
            return engines.reference(load_model(proto))

        monkeypatch.setattr(Engines, "ours", ours)

    return install


def test_a_model_agrees_on_the_real_back_end():
    model = parse("g (float[N, 19] x) => (float[N, 37] y) { p = MatMul(x, w)  y = Relu(p) }", w=normal(19, 37))

    report = ortkiln.check(model, {"x": normal(7, 19)}, threads=1)

    assert report.ok
    assert report.plan.share == 1
    assert report.outputs[0].error < 1e-6


@pytest.mark.parametrize(("old", "node"), [("Neg", "a"), ("Sigmoid", "d"), ("Abs", "y")])
def test_the_wrong_node_is_found_and_isolated(sabotage, old, node):
    sabotage(swap(old, "Softsign"))

    report = ortkiln.check(chain())

    assert not report
    assert (report.divergence.node, report.divergence.op_type, report.divergence.context) == (node, old, ())


def test_a_fault_that_needs_a_fusion_is_not_hidden_by_the_search(sabotage):
    def fuse_wrongly(graph):
        if any(node.op_type == "MatMul" for node in graph.node) and "c" not in [value.name for value in graph.output]:
            swap("Sigmoid", "Softsign")(graph)

    sabotage(fuse_wrongly)

    divergence = ortkiln.check(chain()).divergence

    assert (divergence.node, divergence.context) == ("d", ("c",))


def test_a_reproducer_stands_alone_and_fails_again(sabotage, tmp_path):
    onnx.save(chain(), tmp_path / "chain.onnx", save_as_external_data=True, location="chain.data")
    sabotage(
        lambda graph: [
            node.attribute.append(onnx.helper.make_attribute("perm", [0, 1]))
            for node in graph.node
            if node.op_type == "Transpose"
        ]
    )

    ortkiln.check(tmp_path / "chain.onnx").save_reproducer(tmp_path / "fault")
    (tmp_path / "chain.data").unlink()

    saved = tmp_path / "fault" / "model.onnx"
    assert [node.op_type for node in onnx.load(saved).graph.node] == ["Transpose", "MatMul"]
    assert ortkiln.check(saved, read_archive(tmp_path / "fault" / "inputs.npz")).divergence.node == "c"


def test_a_failing_run_is_a_mismatch_with_its_node(sabotage):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { a = Neg(x)  b = Add(a, a)  y = Abs(b) }")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    model.graph.output[0].type.tensor_type.ClearField("shape")
    sabotage(swap("Add", "MatMul"))

    divergence = ortkiln.check(model).divergence

    assert divergence.node == "b"
    assert divergence.problem.startswith("it fails")


def test_the_search_crosses_sequences_and_subgraphs(sabotage):
    model = parse(
        """g (float[4] x, bool c) => (float[4] y) {
            a = Neg(x)  s = SequenceConstruct(a)
            b = If(c) <then_branch = t () => (float[4] p) { p = Relu(a) },
                       else_branch = e () => (float[4] q) { q = Tanh(a) }>
            j = ConcatFromSequence<axis = 0>(s)  y = Add(j, b)
        }"""
    )
    sabotage(swap("Add", "Sub"))

    assert ortkiln.check(model).divergence.node == "y"


def test_sequence_map_and_bfloat16_outputs_are_compared(sabotage):
    model = parse(
        """g (bfloat16[1, 2] x) => (bfloat16[1, 2] half, seq(float[1, 2]) items, seq(map(int64, float)) scores) {
            f = Cast<to = 1>(x)  a = Neg(f)  half = Cast<to = 16>(a)  items = SequenceConstruct(a)
            scores = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(a)
        }"""
    )
    feeds = {"x": np.array([[1, -2]], ml_dtypes.bfloat16)}

    sabotage(lambda graph: None)
    assert ortkiln.check(model, feeds).ok

    sabotage(swap("Neg", "Abs"))
    assert all(output.problem for output in ortkiln.check(model, feeds).outputs)


def quantized_layers(count=8):
    layers = "".join(
        f"""q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i})  d{i} = DequantizeLinear(q{i}, s{i}, z{i})
            p{i} = MatMul(d{i}, w)  x{i + 1} = Tanh(p{i}) """
        for i in range(count)
    )
    return parse(f"g (float[128, 64] x0) => (float[128, 64] y) {{ {layers} y = Neg(x{count}) }}", w=normal(64, 64) / 5)


def perturb_weights(graph):
    for tensor in graph.initializer:
        noisy = onnx.numpy_helper.to_array(tensor) * (1 + 1e-5 * normal(*tensor.dims, seed=1))
        tensor.CopyFrom(onnx.numpy_helper.from_array(noisy, tensor.name))


def test_flipped_quantization_steps_are_not_a_fault(sabotage):
    sabotage(perturb_weights)

    report = ortkiln.check(quantized_layers())

    assert report.outputs[0].problem
    assert report.ok
    assert "every stage agrees" in report.note


def test_a_fault_among_flipped_steps_is_still_found(sabotage):
    sabotage(lambda graph: (perturb_weights(graph), swap("Neg", "Abs")(graph)))

    assert ortkiln.check(quantized_layers()).divergence.node == "y"


def test_a_fault_that_cutting_at_quantizers_hides_still_fails(sabotage):
    def fuse_wrongly(graph):
        if len(graph.output) == 1:
            swap("Tanh", "Softsign")(graph)

    sabotage(fuse_wrongly)

    report = ortkiln.check(quantized_layers())

    assert not report.ok
    assert "spans a quantizer" in report.note


def test_a_random_model_is_refused(sabotage):
    sabotage(lambda graph: graph.node[0].attribute.append(onnx.helper.make_attribute("seed", 1.0)))

    with pytest.raises(ortkiln.InputError, match="random"):
        ortkiln.check(parse("g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"))


def test_inputs_that_the_cpu_provider_rejects_are_an_input_error():
    with pytest.raises(ortkiln.InputError, match=r"rejects the inputs \(x \[2, 5\]\)"):
        ortkiln.check(chain(), {"x": normal(2, 5)})


def test_float64_rules_for_us_where_the_cpu_provider_approximates():
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = Sigmoid(x) }")

    report = ortkiln.check(model, {"x": normal(4, 64) - 14})

    assert (report.ok, report.plan.share) == (True, 1)
    assert report.outputs[0].problem
    assert "ortkiln is the more exact" in report.note


def test_float64_reaches_into_loops_and_past_operators_that_lack_it():
    model = parse(
        """g (float[1, 2, 8, 8] x) => (float[3, 1, 2, 4, 4] y) <int64 trips = {3}, float one = {1}> {
            p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            last, stack = Loop(trips, "", p) <body = b (int64 i, bool c, float[1, 2, 4, 4] s)
                => (bool d, float[1, 2, 4, 4] t, float[1, 2, 4, 4] u)
                { d = Identity(c)  t = Sub(s, one)  u = Sigmoid(t) }>
            y = Erf(stack)
        }"""
    )

    report = ortkiln.check(model, {"x": normal(1, 2, 8, 8) - 13})

    assert (report.ok, report.plan.share) == (True, 1)
    assert "ortkiln is the more exact" in report.note


@pytest.mark.parametrize(("spread", "spike", "ok"), [(1.001, 1, True), (1, 1.3, False)])
def test_the_cpu_providers_small_errors_do_not_cover_one_wrong_element(monkeypatch, spread, spike, ok):
    x = np.full(2**16, -14, np.float32)
    y = spread / (1 + np.exp(-x))
    y[5] *= spike
    answering = load_model(parse("g (float[N] x) => (float[N] y) { y = Identity(w) }", w=y))
    monkeypatch.setattr(Engines, "ours", lambda engines, model, **_: engines.reference(answering))

    assert ortkiln.check(parse("g (float[N] x) => (float[N] y) { y = Sigmoid(x) }"), {"x": x}).ok == ok


def test_float64_rules_against_a_fault(sabotage):
    sabotage(swap("Sigmoid", "Softsign"))

    report = ortkiln.check(chain())

    assert not report.ok
    assert "Against float64" in report.note


def test_the_search_passes_a_first_difference_that_does_no_harm(sabotage):
    model = parse(
        """g (float[N, 32] x) => (float[N, 32] y) <float tiny = {1e-3}> {
            a = Sin(x)  b = Mul(a, tiny)  c = Add(b, x)  d = Tanh(c)  y = Neg(d)
        }"""
    )
    sabotage(lambda graph: (swap("Sin", "Cos")(graph), swap("Tanh", "Softsign")(graph)))

    assert ortkiln.check(model).divergence.node == "d"


def test_the_search_passes_a_node_on_which_we_are_the_more_exact(monkeypatch):
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { s = Sigmoid(x)  l = Log(s)  a = Abs(l)  y = Neg(a) }")
    real = Engines.ours

    def ours(engines, model, **options):
        proto = model.with_weights()
        swap("Abs", "Ceil")(proto.graph)
        return real(engines, load_model(proto), **options)

    monkeypatch.setattr(Engines, "ours", ours)

    assert ortkiln.check(model, {"x": np.linspace(-30, -20, 64, dtype="f4")[None]}).divergence.node == "a"


def test_rounding_that_later_nodes_amplify_is_traced_to_its_source(sabotage):
    model = parse(
        """g (float[N, 32] x) => (float[N, 32] y) <float large = {1e4}> {
            a = Neg(x)  b = MatMul(a, w)  c = Mul(b, large)  d = Sin(c)  y = Abs(d)
        }""",
        w=normal(32, 32),
    )

    def edit(graph):
        for tensor in graph.initializer:
            if tensor.name == "w":
                tensor.CopyFrom(onnx.numpy_helper.from_array(normal(32, 32) * np.float32(1.00001), "w"))

    sabotage(edit)

    divergence = ortkiln.check(model).divergence

    assert (divergence.node, divergence.is_amplified) == ("b", True)


def test_the_search_looks_inside_the_bodies_of_loops_and_branches(sabotage, tmp_path):
    model = parse(
        """g (float[N, 32] x) => (float[N, 32] y) <int64 trips = {4}, int64 two = {2}> {
            a = Neg(x)
            y = Loop(trips, "", a) <body = b (int64 i, bool c, float[N, 32] s) => (bool d, float[N, 32] t) {
                d = Identity(c)  third = Equal(i, two)
                t = If(third) <then_branch = p () => (float[N, 32] r) { m = MatMul(s, w)  h = Tanh(m)  r = Add(h, x) },
                               else_branch = q () => (float[N, 32] k) { k = Add(s, a) }>
            }>
        }""",
        w=normal(32, 32),
    )
    sabotage(lambda graph: [swap("Tanh", "Softsign")(inner) for inner in nested_graphs(graph)])

    report = ortkiln.check(model)
    report.save_reproducer(tmp_path)

    assert (report.divergence.node, report.divergence.within) == ("h", ("y", "t"))
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["Tanh"]


def test_generated_inputs_that_the_outputs_ignore_do_not_pass(sabotage):
    sabotage(lambda graph: None)
    model = parse("g (float[N, 8] x) => (float[N, 8] y) <float k = {100}> { a = Sub(x, k)  y = Relu(a) }")

    report = ortkiln.check(model)

    assert (report.ok, report.is_vacuous) == (False, True)
    assert "--input x=" in report.note
    assert ortkiln.check(model, {"x": normal(2, 8)}).ok


def test_a_random_model_does_not_hide_that_it_ignores_its_input(sabotage):
    sabotage(lambda graph: None)
    model = parse(
        "g (float[9] x, float[1] gain) => (float[9] y) { n = RandomNormalLike(x)  a = Mul(x, gain)  y = Add(a, n) }"
    )

    assert ortkiln.check(model).ok
    assert ortkiln.check(model, {"gain": 0}).is_vacuous


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[N, 8] x) => (int64[2] y) { y = Shape(x) }",
        "g (float[N, 64] x) => (float y) { r = Sqrt(x)  y = ReduceSum<keepdims = 0>(r) }",
        "g (float[?, ?] x) => (float[?, 4, 128] y) <int64[3] s = {0, 4, 128}> { y = Reshape(x, s) }",
        "g (float[?, 8] x, float[2, ?, 8] state) => (float[3, ?, 8] y) <int64[1] a = {0}>"
        "{ u = Unsqueeze(x, a)  y = Concat<axis = 0>(u, state) }",
    ],
)
def test_other_guesses_follow_inputs_that_are_refused_or_ignored(sabotage, graph):
    sabotage(lambda graph: None)

    assert ortkiln.check(parse(graph)).ok


def test_a_refusal_names_the_input_to_give():
    model = parse(
        "g (float[N, 8] x, float[?] table) => (float[N, 8] y, float[7, 11] z) <int64[2] s = {7, 11}>"
        "{ y = Neg(x)  [cut] z = Reshape(table, s) }"
    )

    with pytest.raises(ortkiln.InputError, match="Give 'table' yourself, as in --input table=FILE"):
        ortkiln.check(model)


@pytest.mark.parametrize(("own", "ours", "ok"), [(0.01, 0.015, True), (0.01, 0.03, False), (np.nan, 0.03, False)])
def test_a_model_may_differ_about_as_much_as_the_cpu_provider_does_from_itself(monkeypatch, own, ours, ok):
    reference = Engines.reference

    def scaled(engines, model, error):
        runner = reference(engines, model)
        run = runner.session.run
        runner.session.run = lambda *arguments: [output * np.float32(1 + error) for output in run(*arguments)]
        return runner

    monkeypatch.setattr(Engines, "reference", lambda self, model: scaled(self, model, 0 if self.optimizes else own))
    monkeypatch.setattr(Engines, "ours", lambda self, model, **_: scaled(self, model, ours))

    report = ortkiln.check(chain())

    assert (report.ok, "amplifies rounding" in report.note) == (ok, ok)
