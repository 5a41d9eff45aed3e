"""Small models and sessions for the provider's tests."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import ortkiln
from helpers import planned_session

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "local": 1]>'
X = np.array([-2, -1, 1, 2], np.float32)
# No rule takes an operator of ai.onnx.ml, so Binarizer stands for a declined node.
DECLINED = "g (float[N] x) => (float[N] y) { a = ai.onnx.ml.Binarizer(x)  y = ai.onnx.ml.Binarizer(a) }"
SUPPORTED = "g (float[N] x) => (float[N] y) { a = Relu(x)  y = Add(a, x) }"
SUPPORTED_RESULT = [-2, -1, 2, 4]


def needs_ort(minor, reason):
    return pytest.mark.skipif(int(ort.__version__.split(".")[1]) < minor, reason=f"before 1.{minor}, {reason}")


def parse(text, **initializers):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def session_options(driver="local-task", fallback=False, entries=None, **provider_options):
    ortkiln.register()
    [device] = [device for device in ort.get_ep_devices() if device.device.metadata.get("iree.driver") == driver]
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {"background_compile": "0"} | provider_options)
    for key, value in {"session.disable_cpu_ep_fallback": str(int(not fallback)), **(entries or {})}.items():
        options.add_session_config_entry(key, value)
    return options


def create(model, **arguments):
    """A session with its plan as `.plan`. Unless `fallback` is set, it fails if a node is left on the CPU provider."""
    model = parse(model) if isinstance(model, str) else model
    return planned_session(model, session_options(**arguments), enable_fallback=True)


def run_on_cpu(model, feeds):
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feeds)


def run_script(script, tmp_path):
    """Runs Python in a new process, in which `open_session()` gives a session of the SUPPORTED model."""
    path = tmp_path / "model.onnx"
    onnx.save(parse(SUPPORTED), path)
    prelude = f"""
        import sys
        import numpy as np, onnxruntime as ort, ortkiln

        def open_session(driver="local-task"):
            options = ort.SessionOptions()
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            device = next(d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == driver)
            options.add_provider_for_devices([device], {{}})
            return ort.InferenceSession({str(path)!r}, options)

        def assert_works(session):
            assert session.run(None, {{"x": np.float32({X.tolist()})}})[0].tolist() == {SUPPORTED_RESULT}
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert result.returncode == 0, result.stderr
    return result
