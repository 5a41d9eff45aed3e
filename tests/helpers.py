"""Builds small models, and compares our sessions with the CPU provider's."""

import dataclasses
import os

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import numpy_helper

import ortkiln
from ortkiln import targets
from ortkiln.backends.cpu.kernels import dots
from ortkiln.plans import RuleBug
from ortkiln.provider.request import Request

# Relative and absolute. Everything else is compared exactly.
TOLERANCES = {np.dtype("f2"): (1e-2, 1e-3), np.dtype("f4"): (1e-4, 1e-5), np.dtype("f8"): (1e-9, 1e-12)}
# The size of ONNX Runtime's pool in our sessions, and their option `threads`.
THREADS = int(os.environ.get("ORTKILN_TEST_THREADS", "2"))


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax. The keywords become initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def normal(rng, *shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape), dtype)


def _options(optimize, threads=1):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Tests share the cores.
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def cpu_session(model, *, optimize=False):
    return ort.InferenceSession(_source(model), _options(optimize), providers=["CPUExecutionProvider"])


def planned_session(model, options, providers=None, *, enable_fallback=False, timeline=None):
    """A session with our provider's plan as `.plan`."""
    with Request(timeline=timeline).attach(options) as report:
        try:
            session = ort.InferenceSession(_source(model), options, providers, enable_fallback=enable_fallback)
        except Exception as error:
            error.add_note(f"declined: {report.plan.declined}")
            raise
    session.plan = report.plan
    return session


def our_session(model, *, fallback=False, optimize=False, driver="local-task", timeline=None, **provider_options):
    """A session with its plan as `.plan`. Unless `fallback` is set, it exists only if we run every node."""
    ortkiln.register("mlx" if driver == "mlx" else "iree")
    provider_options = {"threads": str(THREADS), "background_compile": "0"} | {
        k: str(v) for k, v in provider_options.items()
    }
    options = _options(optimize, int(provider_options["threads"]))
    device = next(d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == driver)
    options.add_provider_for_devices([device], provider_options)
    if not fallback:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = planned_session(model, options, timeline=timeline)
    assert not any(isinstance(decline, RuleBug) for decline in session.plan.declined), session.plan.declined
    return session


def assert_same(actual, expected, tolerance=None):
    """Compares two lists of outputs. NaN equals NaN."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype in TOLERANCES:
            rtol, atol = tolerance or TOLERANCES[theirs.dtype]
            np.testing.assert_allclose(ours, theirs, rtol, atol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_matches_reference(model, *feeds, tolerance=None, options=None, **feed):
    """Runs each feed on one session without CPU fallback, and returns its plan. `options` go to `our_session`."""
    ours, reference = our_session(model, **(options or {})), cpu_session(model)
    for inputs in feeds or [feed]:
        assert_same(ours.run(None, inputs), reference.run(None, inputs), tolerance)
    return ours.plan


def kernels_of(model, *feeds, **options):
    """Checks the answers, and lists the kinds of kernel that gave the last."""
    timeline = []
    ours, reference = our_session(model, timeline=timeline, **options), cpu_session(model)
    for feed in feeds:
        assert_same(ours.run(None, feed), reference.run(None, feed))
    return [kernel.kind for kernel in timeline[-1].kernels()]


def emulate(monkeypatch, name):
    """Makes `host` a target that lays out and tiles as `name` does, with its dot instructions in plain arithmetic.

    That runs everything of a target that this processor lacks but the instructions themselves.
    """
    host, wanted = targets.find_target("host"), targets.find_target(name)
    emulated = dataclasses.replace(host, name=f"emulated-{name}", isa=wanted.isa)
    monkeypatch.setattr(targets, "TARGETS", (emulated, *targets.TARGETS))
    monkeypatch.setattr(dots, "has_instruction", lambda isa, dot: False)


def declines(model):
    """Why each node that we leave to the CPU provider is left, by operator."""
    return {decline.op_type: decline.reason for decline in our_session(model, fallback=True).plan.declined}
