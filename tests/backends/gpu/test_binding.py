"""Tensors that live on a device."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest

import ortkiln
from helpers import assert_same, cpu_session, normal, our_session, parse
from ortkiln.backends.gpu import discovery, hardware
from provider.support import run_script

needs_vulkan = pytest.mark.skipif(not discovery.list_gpus("vulkan"), reason="there is no Vulkan device")
DRIVERS = ["local-task", "local-sync", pytest.param("vulkan", marks=needs_vulkan)]
SCALE = "g (float[N, 300] x) => (float[N, 300] y) { y = Mul(x, w) }"
WEIGHTS = np.linspace(-1, 1, 300, dtype=np.float32)


def place(driver):
    ortkiln.register()
    device = next(d.device for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == driver)
    return {"device_type": "gpu", "device_id": device.device_id, "vendor_id": device.vendor_id}


def empty(shape, driver="vulkan", dtype=np.float32):
    return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype, **place(driver))


def on_device(array, driver="vulkan"):
    value = empty(array.shape, driver, array.dtype)
    value.update_inplace(array)
    return value


def run_bound(session, inputs, outputs):
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for name, value in outputs.items():
        binding.bind_ortvalue_output(name, value)
    session.run_with_iobinding(binding)


@contextmanager
def copies(uploads, downloads, gpu=None):
    gpu = gpu or hardware.open_gpu("vulkan", 0)
    before = gpu.uploads, gpu.downloads
    yield
    assert (gpu.uploads - before[0], gpu.downloads - before[1]) == (uploads, downloads)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(("shape", "dtype"), [((), "f8"), ((7,), "i1"), ((0, 3), "f4"), ((3, 5), "?"), ((33,), "f2")])
def test_a_tensor_comes_back_from_a_device(rng, driver, shape, dtype):
    array = rng.integers(0, 100, shape).astype(dtype)

    assert_same([on_device(array, driver).numpy()], [array], (0, 0))
    assert_same([ort.OrtValue.ortvalue_from_numpy(array, **place(driver)).numpy()], [array], (0, 0))


@needs_vulkan
def test_a_large_tensor_travels_in_pieces(rng, monkeypatch):
    monkeypatch.setattr("ortkiln.backends.iree.device._STAGING_BYTES", 1000)
    array = normal(rng, 777)

    np.testing.assert_array_equal(on_device(array).numpy(), array)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_tensor_of_a_cpu_device_can_be_fed_to_any_session_and_bound_as_its_output(rng, driver):
    session, x, y = (
        our_session(parse(SCALE, w=WEIGHTS), driver=driver),
        normal(rng, 2, 300),
        empty((2, 300), "local-task"),
    )
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", y)

    session.run_with_iobinding(binding)

    fed = session.run(None, {"x": on_device(x, "local-task")})
    assert_same([y.numpy(), *binding.copy_outputs_to_cpu(), *fed], [x * WEIGHTS] * 3, (0, 0))


@needs_vulkan
def test_a_cpu_session_refuses_tensors_on_a_gpu(rng):
    session, x = our_session(parse(SCALE, w=WEIGHTS)), on_device(normal(rng, 2, 300))

    with pytest.raises(Exception, match="different IREE device"):
        run_bound(session, {"x": x}, {"y": empty((2, 300))})
    with pytest.raises(Exception, match="different IREE device"):
        session.run(None, {"x": x})


@pytest.mark.parametrize("driver", ["local-task", "local-sync"])
def test_a_cpu_session_refuses_to_bind_an_input_that_it_would_copy(rng, driver):
    session, x = our_session(parse(SCALE, w=WEIGHTS), driver=driver), on_device(normal(rng, 2, 300), driver)

    with pytest.raises(Exception, match="Use a 'cpu' OrtValue"):
        session.io_binding().bind_ortvalue_input("x", x)


@needs_vulkan
def test_weights_are_uploaded_once_and_bound_tensors_never(rng):
    x = normal(rng, 2, 300)
    a, b = on_device(x), empty(x.shape)
    with copies(1, 0):
        session = our_session(parse(SCALE, w=WEIGHTS), driver="vulkan")
    with copies(1, 1):
        assert_same(session.run(None, {"x": x}), [x * WEIGHTS])

    with copies(0, 0):
        run_bound(session, {"x": a}, {"y": b})
        run_bound(session, {"x": b}, {"y": a})
        run_bound(session, {"x": a}, {"y": a})

    assert_same([a.numpy()], [x * WEIGHTS**3])


@needs_vulkan
def test_a_cache_grows_on_the_device_from_nothing(rng):
    model = parse(
        "g (float[P, 4] past, float[1, 4] new) => (float[T, 4] present) { present = Concat<axis=0>(past, new) }"
    )
    session, rows, cache = our_session(model, driver="vulkan"), normal(rng, 5, 4), empty((0, 4))
    bindings = [session.io_binding() for _ in rows]

    with copies(len(rows), 0):
        for binding, row in zip(bindings, rows, strict=True):
            binding.bind_ortvalue_input("past", cache)
            binding.bind_cpu_input("new", row[None])
            binding._iobinding.bind_output("present", ort.OrtDevice.make(*place("vulkan").values())._get_c_device())
            session.run_with_iobinding(binding)
            [cache] = binding.get_outputs()

    np.testing.assert_array_equal(cache.numpy(), rows)


@needs_vulkan
def test_attention_updates_a_cache_that_stays_on_the_device(rng):
    model = parse(
        """g (float[1, 1, 32] q, float[1, 1, 16] k, float[1, 1, 16] v, float[1, 1, 4, 16] keys,
              float[1, 1, 4, 16] values, int32[1] past, int32 total)
              => (float[1, 1, 32] y, float[1, 1, 4, 16] new_keys, float[1, 1, 4, 16] new_values) {
            y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
                q, k, v, keys, values, past, total)
        }"""
    )
    session, reference, y = our_session(model, driver="vulkan"), cpu_session(model), empty((1, 1, 32))
    cache = {name: np.zeros((1, 1, 4, 16), np.float32) for name in ("keys", "values")}
    keys, values = map(on_device, cache.values())

    for past in range(3):
        step = {name: normal(rng, 1, 1, size) for name, size in zip("qkv", (32, 16, 16), strict=True)}
        step |= {"past": np.int32([past]), "total": np.array(past + 1, np.int32)}
        inputs = {name: on_device(array) for name, array in step.items()} | {"keys": keys, "values": values}
        with copies(0, 0):
            run_bound(session, inputs, {"y": y, "new_keys": keys, "new_values": values})
        expected, cache["keys"], cache["values"] = reference.run(None, step | cache)
        assert_same([y.numpy(), keys.numpy(), values.numpy()], [expected, *cache.values()])


@needs_vulkan
def test_tensors_between_partitions_stay_on_the_device(rng):
    """From the second run on, ONNX Runtime packs them into one allocation."""
    model = parse(
        """g (float[6, 6] x) => (float[6, 6] y) {
            a = MatMul(x, x)
            b = MatMul(a, x)
            c = Neg(a)
            row = ReduceMax<keepdims=0>(b, axes)
            mask = ai.onnx.ml.Binarizer(row)
            e = Mul(c, mask)
            y = MatMul(e, b)
        }""",
        axes=[0],
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    session, y = our_session(model, driver="vulkan", fallback=True), empty((6, 6))
    assert len(session.plan.partitions) == 2

    for _ in range(3):
        x = normal(rng, 6, 6)
        value = on_device(x)
        with copies(1, 1):  # `mask` and `row`
            run_bound(session, {"x": value}, {"y": y})
        assert_same([y.numpy()], cpu_session(model).run(None, {"x": x}), (1e-4, 1e-3))


@needs_vulkan
def test_a_partition_in_the_body_of_a_cpu_loop_reads_outer_constants(rng):
    model = parse(
        """g (float[6, 6] x, int64 trips) => (float[6, 6] y) {
            y = Loop(trips, , x) <body = step (int64 i, bool c, float[6, 6] u) => (bool go, float[6, 6] v) {
                go = Identity(c)
                p = MatMul(u, w)
                v = ai.onnx.ml.Scaler<offset=[0.0], scale=[0.5]>(p)
            }>
        }""",
        w=normal(rng, 6, 6),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    session, feeds = our_session(model, driver="vulkan", fallback=True), {"x": normal(rng, 6, 6), "trips": np.array(3)}

    assert [partition.op_types for partition in session.plan.partitions] == [("MatMul", "Identity")]
    assert_same(session.run(None, feeds), cpu_session(model).run(None, feeds))


@needs_vulkan
def test_the_nested_cpu_session_takes_tensors_on_the_device(rng, monkeypatch):
    session, x = our_session(parse(SCALE, w=WEIGHTS), driver="vulkan", fallback=True), normal(rng, 2, 300)
    assert session.plan.share == 1

    def refuse(*arguments, **keywords):
        raise ortkiln.CompileError("no")

    monkeypatch.setattr("ortkiln.runtime.loaded.LoadedVariant.try_run", lambda *arguments: False)
    monkeypatch.setattr("ortkiln.runtime.general.trace_whole", refuse)

    assert_same(session.run(None, {"x": x}), [x * WEIGHTS])


@needs_vulkan
def test_device_id_reaches_a_gpu_that_onnx_runtime_does_not_list(rng, monkeypatch):
    """The second GPU is the first, opened again."""
    x = normal(rng, 2, 300)
    a, b, [first, *_] = on_device(x), empty(x.shape), discovery.list_gpus("vulkan")
    both = first, discovery.GpuInfo(**vars(first) | {"index": 1, "name": "second"})
    monkeypatch.setattr(discovery, "all_gpus", lambda: both)

    with copies(0, 0), copies(2, 1, hardware.open_gpu("vulkan", 1)):
        session = our_session(parse(SCALE, w=WEIGHTS), driver="vulkan", device_id=1)
        assert_same(session.run(None, {"x": x}), [x * WEIGHTS])
    run_bound(session, {"x": a}, {"y": b})

    assert_same([b.numpy()], [x * WEIGHTS])


@needs_vulkan
def test_writing_a_compiled_model_uploads_nothing(tmp_path):
    options = ort.SessionOptions()
    place("vulkan")
    options.add_provider_for_devices(
        [d for d in ort.get_ep_devices() if "vulkan" in d.device.metadata.values()][:1], {}
    )

    with copies(0, 0):
        ort.ModelCompiler(options, parse(SCALE, w=WEIGHTS).SerializeToString()).compile_to_file(
            str(tmp_path / "m.onnx")
        )

    session = our_session(str(tmp_path / "m.onnx"), driver="vulkan")
    assert_same(session.run(None, {"x": np.ones((1, 300), np.float32)}), [WEIGHTS[None]])


@needs_vulkan
def test_released_tensors_leave_nothing_on_the_device(rng):
    session, x = our_session(parse(SCALE, w=WEIGHTS), driver="vulkan"), normal(rng, 2, 300)
    from ortkiln.provider import memory

    gc.collect()
    before = set(memory._blocks)

    run_bound(session, {"x": on_device(x)}, {"y": empty(x.shape)})
    session.run(None, {"x": x})

    assert set(memory._blocks) == before


@needs_vulkan
def test_only_a_software_device_closes_with_its_last_user(tmp_path):
    script = """
        import psutil
        from ortkiln.backends.gpu.discovery import list_gpus
        ortkiln.register()
        device = next(d.device for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "vulkan")
        for _ in range(2):
            assert_works(session := open_session("vulkan"))
            tensor = ort.OrtValue.ortvalue_from_numpy(np.ones(4), "gpu", device.device_id, 0x1EEE)
            del session
            assert tensor.numpy().sum() == 4
            threads = psutil.Process().num_threads()
            del tensor
            assert (psutil.Process().num_threads() < threads) == list_gpus("vulkan")[0].is_software
    """
    run_script(script, tmp_path)


@needs_vulkan
def test_runs_reuse_buffers_and_those_of_several_threads_stay_apart(rng, monkeypatch):
    session, inputs = our_session(parse(SCALE, w=WEIGHTS), driver="vulkan"), normal(rng, 40, 2, 300)

    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: session.run(None, {"x": x})[0], inputs))
    monkeypatch.setattr(hardware.Gpu, "allocate", None)

    assert_same(outputs, list(inputs * WEIGHTS))
    assert_same(session.run(None, {"x": inputs[0]}), outputs[:1])


@needs_vulkan
def test_a_tensor_that_does_not_fit_is_an_error():
    with pytest.raises(Exception, match="has no room for a tensor of"):
        ort.copy_tensors([empty([2**37])], [empty([2**37])])


@needs_vulkan
def test_sessions_and_tensors_on_a_gpu_outlive_registration_and_interpreter_and_refuse_a_fork(tmp_path):
    script = """
        import os
        ortkiln.register()
        earlier = open_session("vulkan")
        ort.unregister_execution_provider_library("IREE")
        assert_works(earlier)
        ortkiln.register()
        sys.session = open_session("vulkan")
        device = next(d.device for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "vulkan")
        sys.kept = [ort.OrtValue.ortvalue_from_numpy(np.ones(4), "gpu", n, 0x1EEE) for n in (0, device.device_id)]
        assert_works(sys.session)
        if hasattr(os, "fork") and not (child := os.fork()):
            try:
                assert_works(sys.session)
            except Exception as error:
                os._exit("forked" not in str(error))
            os._exit(1)
        assert not hasattr(os, "fork") or os.waitpid(child, 0)[1] == 0
    """
    run_script(script, tmp_path)
