"""IREE's real CUDA driver, on a mock of NVIDIA's library that has only the name which containers give it."""

import sys
from ctypes.util import find_library
from pathlib import Path

import pytest

from processes import run
from provider.support import X, run_script

pytestmark = pytest.mark.xfail(sys.platform != "linux" or bool(find_library("cuda")), reason="no mock", run=False)


@pytest.fixture(autouse=True)
def mock_driver(tmp_path, monkeypatch):
    source, library = Path(__file__).with_name("mock_cuda.c"), tmp_path / "libcuda.so.1"
    run("cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, source)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def test_the_driver_is_found_by_its_versioned_name_and_stays_whole_for_others(tmp_path):
    script = """
        import ctypes, os
        from ortkiln.backends.gpu import discovery, hardware
        before = dict(os.environ)
        [found] = discovery.list_gpus("cuda")
        assert (found.name, found.architecture) == ("Mock GPU", "sm_90")
        assert hardware.open_gpu("cuda", 0).upload(np.arange(5)).to_host().tolist() == [0, 1, 2, 3, 4]

        def address(library):
            return ctypes.cast(ctypes.CDLL(library).cuCtxGetCurrent, ctypes.c_void_p).value

        assert address("libcuda.so") == address("libcuda.so.1")
        assert not hasattr(ctypes.CDLL(None), "cuGetProcAddress") and dict(os.environ) == before
    """
    run_script(script, tmp_path)


def test_a_thread_keeps_its_own_context_and_any_thread_can_free(tmp_path):
    script = """
        import ctypes, gc, time
        from concurrent.futures import ThreadPoolExecutor
        from ortkiln.backends.gpu import hardware
        from ortkiln.provider.pool import Lease
        driver = ctypes.CDLL("libcuda.so.1")

        def keeping(context, action):
            driver.cuCtxSetCurrent(ctypes.c_void_p(context))
            result = action()
            driver.cuCtxGetCurrent(ctypes.byref(after := ctypes.c_void_p()))
            assert after.value == context
            return result

        def counts():
            names = "allocations", "modules", "calls_without_context"
            return [ctypes.c_int.in_dll(driver, f"mock_{name}").value for name in names]

        ortkiln.register()
        gpu = keeping(1234, lambda: hardware.open_gpu("cuda", 0))
        idle = counts()
        for context in (1234, None):
            held = keeping(context, lambda: [open_session("cuda"), gpu.allocate([4], "f4")])
            keeping(context, lambda: held[0].run(None, {"x": np.float32(X)}))
            assert counts()[0] > idle[0] and counts()[1] > 0
            with ThreadPoolExecutor(1) as other:
                other.submit(keeping, context, lambda: (held.clear(), gc.collect(), Lease._pools.clear())).result()
            deadline = time.monotonic() + 20  # IREE's own thread lets go of the last commands.
            while counts() != idle and not counts()[2] and time.monotonic() < deadline:
                time.sleep(0.01)
            assert counts() == [idle[0], 0, 0], counts()
    """
    run_script(script.replace("(X)", f"({X.tolist()})"), tmp_path)
