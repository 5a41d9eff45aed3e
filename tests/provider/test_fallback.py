import numpy as np
import pytest

from ortkiln import InputError
from ortkiln.graph.export import detach_weights, to_model
from ortkiln.graph.source import ElementType, SourceGraph, SourceNode, TensorData, ValueInfo
from ortkiln.runtime.fallback import CpuRunner


def run_node(op_type, inputs, result_type, **attributes):
    names = tuple(f"x{index}" for index in range(len(inputs)))
    values = {name: ValueInfo(tensor.type, (99,)) for name, tensor in zip(names, inputs, strict=True)}
    node = SourceNode(0, "the_node", "", op_type, 21, names, ("y",), attributes)
    graph = SourceGraph((node,), names, ("y",), values | {"y": ValueInfo(result_type, None)}, {}, {"": 21})
    outputs = {}

    def allocate(index, shape):
        return outputs.setdefault(index, np.empty(result_type.stored_shape(shape), result_type.storage))

    CpuRunner(graph).run(inputs, allocate)
    return outputs[0]


def floats(values):
    array = np.array(values, np.float32)
    return TensorData(ElementType.FLOAT, array.shape, array)


@pytest.mark.parametrize("values", [2, [], [[1, 2, 3]]])
def test_declared_shapes_are_ignored(values):
    x = floats(values)

    np.testing.assert_array_equal(run_node("Neg", [x], ElementType.FLOAT), -x.array, strict=True)


@pytest.mark.parametrize(
    ("type", "bits"),
    [
        (ElementType.BFLOAT16, [0x3F80, 0x4000, 0xC000]),
        (ElementType.FLOAT8E5M2, [0x3C, 0x40, 0xC0]),
        (ElementType.INT4, [0x21, 0x0E]),
    ],
)
def test_types_that_numpy_lacks_pass_in_and_out(type, bits):
    stored = TensorData(type, (3,), np.array(bits, type.storage))

    assert run_node("Cast", [stored], ElementType.FLOAT, to=1).tolist() == [1, 2, -2]
    assert run_node("Cast", [floats([1, 2, -2])], type, to=int(type)).tolist() == bits


def test_bad_inputs_name_the_node():
    with pytest.raises(InputError, match="the_node"):
        run_node("Add", [floats([1, 2]), floats([1, 2, 3])], ElementType.FLOAT)


def test_weights_of_the_graph_and_its_bodies_stay_out_of_the_model(rng):
    weight, info = floats(rng.standard_normal(2000)), ValueInfo(ElementType.FLOAT, None)
    values = dict.fromkeys(("w", "x", "y", "z"), info) | {"c": ValueInfo(ElementType.BOOL, None)}

    def branch(constant):
        node = SourceNode(1, "", "", "Mul", 14, ("x", "w"), ("z",))
        return SourceGraph((node,), (), ("z",), values, {"w": constant}, {"": 21})

    bodies = {"then_branch": branch(weight), "else_branch": branch(floats(-weight.array))}
    node = SourceNode(0, "", "", "If", 21, ("c",), ("y",), bodies, ("x", "w"))
    graph = SourceGraph((node,), ("c", "x"), ("y",), values, {"w": weight}, {"": 21})
    runner, y = CpuRunner(graph, doubts_inputs=True), np.empty(2000, np.float32)

    for condition, sign in ((True, 1), (False, -1)):
        runner.run([TensorData(ElementType.BOOL, (), np.array(condition)), floats(2)], lambda *_: y)
        np.testing.assert_array_equal(y, 2 * sign * weight.array)
    assert to_model(*detach_weights(graph)).ByteSize() < 1000
