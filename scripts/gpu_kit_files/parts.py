"""One part of the kit's run: `parts.py ENGINE SUBJECT RECORD`.

A part is a list of named steps. The record, a JSON file, has each one's result, or null while it runs. Steps that it
has already are passed over. An exception ends the process, since a GPU's error may spoil all that follows it.
"""

import json
import lzma
import os
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache, partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from networks import NETWORKS, make_inputs, make_module

KIT = Path(__file__).resolve().parent
ENGINES = json.loads((KIT / "contents.json").read_text())["engines"]
SIZES = ("small", "large")
TIMING_SECONDS = 0.5
SLOW_MS = 100  # With the small input. The large one would then take minutes.
PACKAGES = {"iree-base-compiler", "numpy", "onnx", "onnxruntime", "onnxruntime-gpu", "torch", "transformers"}


def open_model(path, engine=None, timeline=None, **options):
    """A session that leaves nothing to the CPU provider or, without an engine, the CPU provider's."""
    from ortkiln.engines.engines import select_engines
    from ortkiln.models.model import load_model

    engines = select_engines(ENGINES[engine][0] if engine else None, options)
    model = load_model(unpack(path))
    if engine:
        return replace(engines, config={"session.disable_cpu_ep_fallback": "1"}).ours(model, timeline=timeline)
    return engines.reference(model)


@cache
def unpack(path):
    return lzma.decompress(path.read_bytes())


def repeat(run):
    """The seconds of each call, of at least one."""
    seconds = []
    while sum(seconds) < TIMING_SECONDS:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return seconds


def timed(run):
    """From host memory to host memory. It must have run before."""
    seconds = repeat(run)
    return {"ms": 1e3 * statistics.median(seconds), "least_ms": 1e3 * min(seconds), "runs": len(seconds)}


class Subject:
    """A network, its inputs, and the CPU provider's answers."""

    def __init__(self, name):
        self.name, self.folder = name, KIT / "networks" / name
        self.feeds = {size: make_inputs(shape) for size, shape in zip(SIZES, NETWORKS[name].shapes, strict=True)}

    def open(self, engine=None, **options):
        return open_model(self.folder / f"{engine or 'source'}.onnx.xz", engine, **options)

    def check(self, actual, size, precision):
        from ortkiln.agreement.comparison import TOLERANCES, Tolerance, compare

        [expected] = self.open().run(self.feeds[size]).values()
        result = compare(self.name, actual, expected, Tolerance(TOLERANCES[precision]))
        error = result.error if np.isfinite(result.error) else None
        return {"right": not result.problem, "error": error, "problem": result.problem, "shape": expected.shape}


def machine_steps():
    def devices():
        from ortkiln.backends.gpu.discovery import all_gpus

        return {f"{gpu.driver} {gpu.index}": asdict(gpu) for gpu in all_gpus()}

    def system():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), None)
        return {"processor": processor, "threads": len(os.sched_getaffinity(0)), "python": sys.version}

    def packages():
        return {name: each.version for each in distributions() if (name := each.name.replace("_", "-")) in PACKAGES}

    return [("system", system), ("packages", packages), ("devices", devices)]


def case_steps(engine):
    def judge(path):
        saved = dict(np.load(path.with_name("expected.npz")))
        tolerance = saved.pop("tolerance")
        outputs = open_model(path, engine).run(dict(np.load(path.with_name("inputs.npz"))))
        try:
            for actual, expected in zip(outputs.values(), saved.values(), strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), "its type or shape differs"
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), *tolerance)
                else:
                    np.testing.assert_array_equal(actual, expected)
        except AssertionError as error:
            return {"right": False, "problem": str(error)}
        return {"right": True}

    return [(path.parent.name, partial(judge, path)) for path in sorted(KIT.glob(f"cases/*/{engine}.onnx.xz"))]


def gpu_steps(engine, subject, record):
    session = cache(lambda: subject.open(engine))
    precision = "float16" if ENGINES[engine][1].get("precision") == "fp16" else "float32"

    def load():
        unpack(subject.folder / f"{engine}.onnx.xz")
        start = time.perf_counter()
        session()
        return {"seconds": time.perf_counter() - start}

    def check(size):
        [actual] = session().run(subject.feeds[size]).values()
        return subject.check(actual, size, precision)

    def kernels(size):
        """As `ortkiln profile` times them."""
        timeline, samples = [], defaultdict(list)
        repeat(subject.open(engine, timeline=timeline).bind(subject.feeds[size]))
        for kernel in (kernel for call in timeline for kernel in call.kernels()):
            samples[kernel.site].append(kernel)
        rows = [
            {field: getattr(calls[0], field) for field in ("node", "kind", "shape", "depth", "operations", "bytes")}
            | {"ms": 1e3 * statistics.median(call.seconds for call in calls)}
            for calls in samples.values()
        ]
        return {"total_ms": sum(row["ms"] for row in rows), "kernels": rows}

    yield "load", load
    for size in SIZES:
        if "failure" in record["load"] or (size == "large" and record["time small"].get("ms", 0) > SLOW_MS):
            yield size, lambda: {"skipped": "the model does not load, or the device is too slow"}
            return
        yield f"check {size}", partial(check, size)
        yield f"time {size}", lambda size=size: timed(session().bind(subject.feeds[size]))
        yield f"kernels {size}", partial(kernels, size)
    for size in SIZES if ENGINES[engine][0] == "iree-cuda" and find_spec("torch") else ():
        yield f"driver's kernels {size}", lambda size=size: trace_cuda(session().bind(subject.feeds[size]))


def trace_cuda(run, runs=5):
    """The GPU's own times, by the kernels' names. PyTorch's profiler sees all that a process launches."""
    import torch

    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(runs):
            run()
    rows = [
        {"name": event.key[:120], "calls": event.count / runs, "ms": event.self_device_time_total / runs / 1e3}
        for event in profile.key_averages()
        if event.self_device_time_total
    ]
    return {"total_ms": sum(row["ms"] for row in rows), "kernels": sorted(rows, key=lambda row: -row["ms"])}


def pytorch_steps(subject):
    """Eager, and without TF32. With no GPU it runs on the CPU, to try the kit out."""
    import torch

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module = cache(lambda precision: make_module(subject.name).to(device, getattr(torch, precision)))

    @torch.inference_mode()
    def run(size, precision):
        tensors = {name: torch.from_numpy(array).to(device) for name, array in subject.feeds[size].items()}
        inputs = {name: x.to(getattr(torch, precision)) if x.is_floating_point() else x for name, x in tensors.items()}
        return module(precision)(**inputs)[NETWORKS[subject.name].output].float().cpu().numpy()

    def measure(size, precision):
        module(precision)  # outside inference mode
        error = subject.check(run(size, precision), size, precision)["error"]  # tells that the network is the same
        return timed(partial(run, size, precision)) | {"device": device, "error": error}

    for precision in ("float32", "float16") if device == "cuda" else ("float32",):
        for size in SIZES if device == "cuda" else SIZES[:1]:
            yield f"time {size} {precision}", partial(measure, size, precision)


def cpu_steps(subject):
    from ortkiln.cores import usable_cores
    from ortkiln.engines.timing import time_side_by_side

    def measure(threads):
        feeds, ours = subject.feeds["small"], subject.open("cpu", threads=threads)
        [actual] = ours.run(feeds).values()
        timing = time_side_by_side(subject.open(threads=threads).bind(feeds), ours.bind(feeds), rounds=2)
        figures = {"ms": 1e3 * timing.seconds, "ort_ms": 1e3 * timing.reference_seconds, "speedup": timing.ratio}
        return subject.check(actual, "small", "float32") | figures

    cores = usable_cores()
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    return [(f"threads {threads}", partial(measure, threads)) for threads in counts]


def list_steps(engine, name, record):
    if engine == "machine":
        return machine_steps()
    if obstacle := find_obstacle(engine, name):
        return [("all", lambda: {"skipped": obstacle})]
    if name == "cases":
        return case_steps(engine)
    if engine == "pytorch":
        return pytorch_steps(Subject(name))
    return cpu_steps(Subject(name)) if engine == "cpu" else gpu_steps(engine, Subject(name), record)


def find_obstacle(engine, name):
    from ortkiln.backends.gpu.discovery import list_gpus

    if engine == "pytorch":
        return None if find_spec("torch") else "PyTorch is not installed"
    if name != "cases" and not (KIT / "networks" / name / f"{engine}.onnx.xz").exists():
        return "it was not compiled"
    driver = ENGINES[engine][0].removeprefix("iree-")
    return None if driver == "cpu" or list_gpus(driver) else f"there is no {driver} device"


def main(engine, subject, path):
    path = Path(path)
    record = json.loads(path.read_text()) if path.exists() else {}

    def save(name, result):
        record[name] = result
        (draft := path.with_suffix(".draft")).write_text(json.dumps(record))
        draft.replace(path)

    for name, step in list_steps(engine, subject, record):
        if name not in record:
            save(name, None)
            save(name, step())


if __name__ == "__main__":
    main(*sys.argv[1:])
