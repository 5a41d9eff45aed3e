"""Sessions in an emulated Arm process. Their models are compiled here, which is ten times as fast."""

import itertools
import os
import pickle
import subprocess
import weakref
from contextlib import suppress
from pathlib import Path
from unittest import mock

import onnx
import onnxruntime as ort
import pytest

from arm import worker
from compiled_models import session_options
from ortkiln import targets
from ortkiln.planner.plan import fits_context_node
from ortkiln.provider.request import Request

PYTHON = Path(__file__).parents[2] / "build" / "arm" / "python"
_NEWEST = "max,sve=off,sme=off,pauth=off"  # without what is slow to emulate
# The oldest that QEMU has for each, so that an instruction which a target does not ask for is an error.
PROCESSORS = {"aarch64": "cortex-a53", "aarch64-dot": "neoverse-n1", "aarch64-i8mm": _NEWEST, "aarch64-bf16": _NEWEST}
_real_features = targets._host_has
_numbers = itertools.count()
_machines = {}


class Machine:
    def __init__(self, processor):
        command = [PYTHON, "-c", "from arm.worker import serve; serve()"]
        environment, pipe = os.environ | {"QEMU_CPU": processor}, subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self.unused = []  # sessions

    def call(self, function, *arguments):
        self.process.stdin.write(pickle.dumps((function, arguments)))
        self.process.stdin.flush()
        try:
            answer = pickle.load(self.process.stdout)
        except EOFError:
            pytest.fail(f"the emulated process ended with status {self.process.wait()}")
        if isinstance(answer, Exception):
            raise answer
        return answer


def machine_for(target):
    processor = PROCESSORS[target]
    if processor not in _machines or _machines[processor].process.poll() is not None:
        _machines[processor] = Machine(processor)
    return _machines[processor]


def stop_machines():
    for machine in _machines.values():
        with suppress(BrokenPipeError):
            machine.process.communicate()


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


class RemoteSession:
    def __init__(self, target, opener, model, settings):
        self._machine, self._number = machine_for(target), next(_numbers)
        unused = self._machine.unused
        self._machine.call(worker.close, [unused.pop() for _ in range(len(unused))])
        weakref.finalize(self, unused.append, self._number)
        self.opened = self._machine.call(opener, self._number, _source(model), settings)

    def run(self, *arguments):
        return self._machine.call(worker.call, self._number, "run", *arguments)

    def run_with_ort_values(self, *arguments):
        return self._machine.call(worker.call, self._number, "run_with_ort_values", *arguments)

    def get_outputs(self):
        return self._machine.call(worker.outputs, self._number)

    def io_binding(self):
        pytest.skip("memory cannot be bound in another process")


def reference_session(target, model, *, optimize=False):
    """On the CPU provider of ONNX Runtime's build for Arm."""
    return RemoteSession(target, worker.open_reference, model, optimize)


def has_compiled_form(model):
    """Whether a compiled model can take and give its types."""
    graph = onnx.load_from_string(model).graph if isinstance(model, bytes) else model.graph
    return all(fits_context_node(port.type.tensor_type.elem_type) for port in (*graph.input, *graph.output))


def ordinary_session(target, model, **options):
    """Its kernels are generated under emulation."""
    session = RemoteSession(target, worker.open_ours, model, {"target_cpu": target, **options})
    session.plan, _ = session.opened
    return session


def compile_for(names, model, *, optimize=False, **options):
    """A compiled model, and its plan."""
    levels = ort.GraphOptimizationLevel
    level = levels.ORT_ENABLE_BASIC if optimize else levels.ORT_DISABLE_ALL
    with mock.patch.object(targets, "_host_has", _real_features):
        settings = session_options(target_cpu=",".join(names), **options)
        with Request().attach(settings) as report:
            compiler = ort.ModelCompiler(settings, _source(model), True, graph_optimization_level=level)
            return compiler.compile_to_bytes(), report.plan


def load_on(target, compiled, plan, **options):
    """Proves that the machine chose the stored code for its target."""
    if target == "aarch64-i8mm":  # QEMU has no processor that ends there.
        options["target_cpu"] = target
    session = RemoteSession(target, worker.open_ours, compiled, options)
    loaded, chosen = session.opened
    assert chosen == ({target} if plan.partitions else set())
    assert [partition.cached for partition in loaded.partitions] == [True] * len(plan.partitions)
    session.plan = plan
    return session
