import threading
import tracemalloc

import numpy as np
import pytest

import ortkiln
from helpers import parse
from ortkiln import Session
from ortkiln.engines.capture import capturing, device_work
from ortkiln.session.buffers import allocate
from ortkiln.session.cuda_graph import CudaGraph


@pytest.mark.parametrize("backend", ["iree-cpu", "cpu", "iree-vulkan", "mlx"])
def test_each_run_reads_and_writes_the_same_aligned_arrays(dense, x, backend):
    if any(device.backend == backend and not device.usable for device in ortkiln.devices()):
        pytest.skip(f"this machine cannot use {backend}")
    prepared = Session(dense, backend, dims={"batch": 3}).prepare()
    y = prepared.outputs["y"]

    for scale in 1, 5:
        prepared.inputs["x"][...] = scale * x
        assert prepared.run()["y"] is y
        np.testing.assert_array_equal(y, 2 * (scale * x))
    assert y.ctypes.data % 64 == prepared.inputs["x"].ctypes.data % 64 == 0


def test_a_run_allocates_no_array(dense):
    prepared = Session(dense, "iree-cpu").prepare({"x": np.ones((50_001, 4), "f4")})
    prepared.run()

    tracemalloc.start()
    prepared.run()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < prepared.outputs["y"].nbytes / 10
    assert (prepared.outputs["y"] == 2).all()


def test_buffers_are_independent_and_cannot_be_replaced(dense, x):
    session = Session(dense, "iree-cpu")
    first, second, empty = (session.prepare({"x": rows}) for rows in (x, -x[:1], x[:0]))
    del session

    np.testing.assert_array_equal([*first.run()["y"], *second.run()["y"], *empty.run()["y"]], [*(2 * x), -2 * x[0]])
    with pytest.raises(TypeError):
        first.inputs["x"] = x


@pytest.mark.parametrize("backend", ["iree-cpu", "cpu"])
def test_outputs_that_are_inputs_constants_or_scalars(backend):
    text = """g (float[2] x) => (float[2] x, float[2] c, float[2] same, float sum) {
        same = Identity(x)
        sum = ReduceSum<keepdims=0>(x)
    }"""
    prepared = Session(parse(text, c=np.array([7, 8], "f4")), backend).prepare()

    for values in [1, 2], [3, 5]:
        prepared.inputs["x"][...] = values
        assert [output.tolist() for output in prepared.run().values()] == [values, [7, 8], values, sum(values)]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[n] x) => (float[n] y) { y = Neg(x) }", r"'x' \(float32 \[n\]\): its shape is not fixed"),
        ("g (string[1] s) => (string[1] y) { y = StringConcat(s, s) }", "only numbers"),
        ("g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }", "depends on the inputs' values"),
    ],
)
def test_what_has_no_fixed_size_is_refused(graph, message):
    with pytest.raises(ortkiln.InputError, match=message):
        Session(parse(graph), "cpu").prepare()


def test_a_failed_run_is_an_input_error_and_the_next_works():
    model = parse("g (int64[1] k) => (float[1] y) { y = Gather(w, k) }", w=np.array([3, 4], "f4"))
    prepared = Session(model, "iree-cpu").prepare({"k": [9]})

    with pytest.raises(ortkiln.InputError, match="Gather"):
        prepared.run()
    prepared.inputs["k"][0] = 1
    assert prepared.run()["y"] == 4


def test_a_graph_s_device_buffers_serve_several_host_buffers(dense, x):
    """With host memory standing for the device's."""
    session = Session(dense, "cpu", dims={"batch": 3})
    first, second = (allocate(session._runner, session.inputs, session.outputs, {"x": v}) for v in (x, -x))
    graph = CudaGraph(session._runner, first, "cpu", 0)

    graph.run(first)
    graph.run(second)

    np.testing.assert_array_equal([first.outputs["y"], second.outputs["y"]], [2 * x, -2 * x])


@pytest.mark.parametrize(
    ("held", "wanted", "waits"),
    [
        (capturing, lambda: device_work("tensorrt"), True),
        (lambda: device_work("iree-cuda"), capturing, True),
        (capturing, capturing, True),
        (lambda: device_work("cuda"), lambda: device_work("cuda"), False),
        (capturing, lambda: device_work("iree-cpu"), False),
    ],
)
def test_a_capture_excludes_other_cuda_work(held, wanted, waits):
    entered = threading.Event()

    def enter():
        with wanted():
            entered.set()

    with held():
        threading.Thread(target=enter).start()
        assert entered.wait(0.05 if waits else 120) != waits
    assert entered.wait(120)
