"""The operators' declarations, and the back ends' tables that must agree with them."""

import inspect
import json

import numpy as np
import pytest

from ortkiln.backends.cpu import prepare as cpu
from ortkiln.backends.cpu.kernels.kernel import CpuKernel
from ortkiln.backends.gpu import prepare as gpu
from ortkiln.backends.gpu.kernels.kernel import GpuKernel
from ortkiln.backends.gpu.targets import find_target as find_gpu
from ortkiln.graph import fused, ops
from ortkiln.graph.builder import Graph
from ortkiln.graph.convolution import as_convolution
from ortkiln.graph.core import BOOL, F32, I32
from ortkiln.graph.encoding import Decoder, Encoder
from ortkiln.graph.epilogue import Epilogue
from ortkiln.graph.evaluate import constant_value, evaluate
from ortkiln.graph.op import OpKind
from ortkiln.graph.structure import describe_structure
from ortkiln.steps.kernels import KernelSpec, by_operator, expand_fused
from ortkiln.targets import find_target

ELEMENTWISE = [op for op in ops.BY_NAME.values() if op.is_elementwise and op.kind is not OpKind.MOVE]
STRUCTURED = [op for op in ops.BY_NAME.values() if op.meaning and not op.is_elementwise]
TYPES = {OpKind.BITWISE: [I32, BOOL], OpKind.FLOAT: [F32], OpKind.TRANSCENDENTAL: [F32]}


def cases():
    """Each elementwise operator, with each kind of type that it takes, and its number of operands."""
    for op in ELEMENTWISE:
        function = getattr(op.meaning, "pyfunc", op.meaning)
        count = function.nin if isinstance(function, np.ufunc) else len(inspect.signature(function).parameters)
        for dtype in TYPES.get(op.kind, [F32, I32]):
            if dtype != BOOL or op not in (ops.SHL, ops.SHR):
                yield op, dtype, count


@pytest.mark.parametrize(
    "new_kernel",
    [lambda: CpuKernel(find_target("x86-64-v3"), ()), lambda: GpuKernel(find_gpu("vulkan", None), ())],
    ids=["cpu", "gpu"],
)
def test_code_is_generated_for_every_elementwise_operator(new_kernel):
    for op, dtype, count in cases():
        k, result = new_kernel(), BOOL if op.is_comparison else dtype
        operands = [k.code.effect("operand", dtype) for _ in range(count)]

        assert k.apply(op, result, operands).dtype == result, op


def test_mlx_computes_every_elementwise_operator_as_numpy_does():
    mx = pytest.importorskip("mlx.core")
    from ortkiln.backends.mlx.elementwise import formula_function

    for op, dtype, count in cases():
        values = [[0.25, 0.75, 2.5], [0.5, 0.75, 3]] if dtype == F32 else [[-7, 0, 9], [2, 1, 4]]
        operands, result = np.array(values[:count]).astype(dtype), BOOL if op.is_comparison else dtype
        function = formula_function(Epilogue(((op, result, tuple(range(count))),)), compiled=False)

        actual = np.asarray(function(*map(mx.array, operands)))

        np.testing.assert_allclose(actual, evaluate(op, operands, None, (3,), result), rtol=1e-5, err_msg=op.name)


@pytest.mark.parametrize("kernels", [cpu.KERNELS, gpu.KERNELS], ids=["cpu", "gpu"])
def test_every_core_operator_that_computes_has_a_kernel(kernels):
    computing = [op for op in ops.BY_NAME.values() if op.meaning]

    assert [op for op in computing if op not in kernels or not (kernels[op].generators or kernels[op].pack)] == []


@pytest.mark.parametrize("op", STRUCTURED, ids=str)
def test_a_meaning_takes_every_attribute_that_is_always_given(op):
    fields, defaults = getattr(op.attrs, "_fields", ()), getattr(op.attrs, "_field_defaults", {})

    assert set(fields) - set(defaults) <= inspect.signature(op.meaning).parameters.keys()


def test_a_node_refuses_the_attributes_of_another_operator():
    g = Graph()

    with pytest.raises(AssertionError, match="transpose takes TransposeAttrs"):
        g.node(ops.TRANSPOSE, [g.input([2, 3], F32)], [3, 2], F32, ops.ConcatAttrs(0))


def normalized(g, x, *, epsilon=1e-5, step=ops.EXP):
    epilogue = Epilogue(((step, F32, (0,)),))
    return g.node(fused.NORMALIZE, [x], x.shape, F32, fused.NormalizeAttrs(epsilon, center=True), epilogue)


def test_nodes_are_merged_only_if_their_attributes_and_epilogues_are_equal():
    g = Graph()
    x = g.input([2, 3], F32)

    assert normalized(g, x) is normalized(g, x)
    assert len({normalized(g, x), normalized(g, x, epsilon=1e-6), normalized(g, x, step=ops.LOG)}) == 3
    assert g.reduce(ops.MIN, x, [0]) is not g.reduce(ops.MAX, x, [0])


def test_attributes_and_epilogues_are_part_of_a_cache_key():
    def key(**changes):
        g = Graph()
        g.main.results = [normalized(g, g.input([2, 3], F32), **changes)]
        return describe_structure(g)

    assert key() == key()
    assert len({key(), key(epsilon=1e-6), key(step=ops.LOG)}) == 3


def test_constant_expressions_survive_json(rng):
    g, encoder = Graph(), Encoder()
    x = g.constant(rng.normal(size=(12, 10)), F32)
    rows = g.iota(12, 0, 2)
    scattered = [g.scatter(x, [rows / 2, g.iota(10, 1, 2)], x, kind) for kind in (None, ops.MUL)]
    joined = g.concat([g.pad(g.slice(x, 1, 8, 8, -1), [0, 1], [0, 1]), g.scan(ops.ADD, x, 0), *scattered], 1)
    windows = g.reduce(ops.MAX, g.window(joined, [1], [3], [2], [1]), [2], keepdims=False)
    results = [g.contract(g.transpose(windows, [1, 0]), x), g.argsort(g.apply(ops.EXP, x), 9, descending=True)]

    encoded = json.loads(json.dumps(encoder.constants(results)))

    for decoded, result in zip(Decoder(encoder.buffers).constants(encoded), results, strict=True):
        np.testing.assert_array_equal(constant_value(decoded), constant_value(result))


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ([KernelSpec(fused.SOFTMAX)], fused.SOFTMAX),
        ([], ops.DIV),
        ([KernelSpec(fused.SOFTMAX, accepts=lambda node, tuning: False)], ops.DIV),
        ([KernelSpec(fused.SOFTMAX, expand=lambda g, node: -node.args[0])], ops.NEG),
        ([KernelSpec(fused.SOFTMAX, expand=lambda g, node: None)], ops.DIV),
    ],
    ids=["accepted", "no kernel", "refused", "own form", "no own form"],
)
def test_what_no_kernel_accepts_takes_its_portable_form(specs, expected):
    g = Graph()
    g.main.results = [fused.softmax(g, g.input([2, 3], F32))]

    expand_fused(g, by_operator(*specs), None)

    assert g.main.results[0].op is expected


def test_windows_are_a_convolution_only_with_their_channels_last():
    g = Graph()
    image = g.input([1, 8, 8, 4], F32)
    windows = g.window(image, [1, 2], [3, 3], [1, 1], [1, 1])
    standard = (0, 1, 2, 4, 5, 3)

    assert as_convolution(g.transpose(windows, standard)).image is image
    assert as_convolution(g.transpose(g.slice(windows, 1, 0, 5), standard)).is_standard(grouped=False)
    assert not as_convolution(g.transpose(g.slice(windows, 4, 0, 2), standard)).is_standard(grouped=False)
    assert as_convolution(g.transpose(g.slice(windows, 1, 1, 5), standard)) is None
    assert as_convolution(g.transpose(windows, (0, 3, 1, 2, 4, 5))) is None
