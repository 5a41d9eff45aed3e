import gc

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from ortkiln.graph.export import to_model
from ortkiln.graph.source import ElementType, ValueInfo
from provider.support import SUPPORTED, X, needs_ort, parse, run_on_cpu, session_options


@pytest.fixture
def read(offers):
    def read(model):
        options = session_options(fallback=True)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        ort.InferenceSession(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model, options)
        gc.collect()
        return offers[-1].graph

    return read


def assert_round_trips(model, graph, **feeds):
    for actual, expected in zip(run_on_cpu(to_model(graph), feeds), run_on_cpu(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_nodes_and_declarations(read):
    text = "g (float[N, 3, ?] x) => (float[N, 3, ?] y) { [clip] y = Clip(x, , top) }"

    graph = read(parse(text, top=np.float32(1)))

    [node] = graph.nodes
    assert (node.name, node.domain, node.op_type, node.version) == ("clip", "", "Clip", 13)
    assert (node.inputs, graph.inputs, graph.outputs) == (("x", "", "top"), ("x",), ("y",))
    assert graph.values["x"] == ValueInfo(ElementType.FLOAT, ("N", 3, None))
    assert (graph.constants["top"].shape, graph.opsets[""]) == ((), 21)


def test_attributes_of_every_kind(read):
    model = parse("""g (float[1, 1, 4] x, int64[1] n, float[1, 2, 1] w) => (float[?] a, float[?, ?, ?] b, y) {
        a = ConstantOfShape<value = float[1] {2.5}>(n)
        p = MaxPool<kernel_shape = [2], auto_pad = "SAME_UPPER">(x)
        b = LeakyRelu<alpha = 0.25>(p)
        t = Transpose<perm = [2, 0, 1]>(x)
        r = MatMul(w, z)
        y = RNN<hidden_size = 2, activations = ["Affine"], activation_alpha = [0.5], activation_beta = [1.0]>(t, w, r)
    }""", z=np.ones((1, 2), np.float32))  # fmt: skip
    model.graph.output[2].type.tensor_type.elem_type = TensorProto.FLOAT

    graph = read(model)

    attributes = {name: value for node in graph.nodes for name, value in node.attributes.items()}
    assert attributes["value"].array.tolist() == [2.5]
    assert [attributes[name] for name in ("hidden_size", "alpha", "auto_pad")] == [2, 0.25, "SAME_UPPER"]
    assert [attributes[name] for name in ("perm", "activation_alpha", "activations")] == [[2, 0, 1], [0.5], ["Affine"]]
    assert_round_trips(model, graph, x=X.reshape(1, 1, 4), n=np.int64([3]), w=np.ones((1, 2, 1), np.float32))


def test_an_empty_list_attribute(read):
    model = parse("g (float x) => (float y) { y = Transpose(x) }")
    model.graph.node[0].attribute.add(name="perm", type=onnx.AttributeProto.INTS)

    graph = read(model)

    assert graph.nodes[0].attributes == {"perm": []}
    assert_round_trips(model, graph, x=np.array(1, np.float32))


@pytest.mark.parametrize("count", [0, 5, 4097])
@pytest.mark.parametrize("name", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "FLOAT8E5M2", "INT4", "UINT64", "BOOL"])
def test_constants_keep_their_bits(read, name, count):
    type = ElementType[name]
    stored = np.random.default_rng(0).integers(0, 2, type.stored_shape((count,))).astype(type.storage)
    model = parse("g () => (float[?] y) { y = Cast<to = 1>(w) }")
    model.graph.initializer.append(helper.make_tensor("w", type, [count], stored.tobytes(), raw=True))

    graph = read(model)

    constant = graph.constants["w"]
    assert (constant.type, constant.shape, constant.array.flags.writeable) == (type, (count,), False)
    np.testing.assert_array_equal(constant.array, stored, strict=True)
    assert_round_trips(model, graph)


def test_external_weights_outlive_their_session(read, tmp_path):
    weights = np.arange(1 << 18, dtype=np.float32)
    model = parse("g (float[1] x) => (float[?] y) { y = Add(x, w) }", w=weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)

    array = read(tmp_path / "model.onnx").constants["w"].array

    assert not array.flags.owndata
    np.testing.assert_array_equal(array, weights)


def test_an_overridable_initializer_is_an_input(read):
    graph = read(parse("g (float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }", w=X))

    assert (graph.inputs, graph.constants) == (("x", "w"), {})


def test_strings_and_sequences_do_not_fail(read):
    model = parse(
        "g (string[1] s, float[4] x) => (bool[1] e, seq(float[4]) q) { e = Equal(s, w)  q = SequenceConstruct(x) }",
        w=np.array(["a"], object),
    )

    graph = read(model)

    assert (graph.values["w"].type, graph.constants) == (ElementType.STRING, {})
    assert graph.values["q"] == ValueInfo(None, None)


def test_names_need_not_be_utf8(read):
    model = parse(SUPPORTED.replace("a =", "odd_ =").replace("(a,", "(odd_,"))

    graph = read(model.SerializeToString().replace(b"odd_", b"odd\xff"))

    assert graph.nodes[0].outputs == ("odd\udcff",)
    assert_round_trips(model, graph, x=X)


@needs_ort(27, "the planner is not offered nodes whose bodies read outer values")
def test_bodies_see_outer_values_and_constants(read, offers):
    text = """g (float[N] x, int64 n, bool c) => (float[N] y) {
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[N] s) => (bool again, float[N] t) {
            again = Identity(go)
            t = If(go) <
                then_branch = yes () => (float[N] u) { u = Add(s, w) },
                else_branch = no () => (float[N] v) { v = Mul(s, x) }
            >
        }>
    }"""
    model = parse(text, w=X)

    graph = read(model)

    [loop] = graph.nodes
    body = loop.attributes["body"]
    assert (loop.implicit_inputs, body.inputs, list(body.constants)) == (("w", "x"), ("i", "go", "s"), ["w"])
    assert [offer.nested for offer in offers] == [True, True, True, False]
    assert offers[2].graph.inputs == ("i", "go", "s", "x")
    assert_round_trips(model, graph, x=X, n=np.array(3), c=np.array(True))
