"""Creates one session in a fresh process, runs it, and prints what that cost. It imports little on purpose."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort


def main(provider: str, model: str, options: str, seconds: str, *inputs: str) -> None:
    """Runs each file of inputs once, and then for `seconds` more."""
    start = time.time()
    provider_options = json.loads(options)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = int(provider_options["threads"])
    if provider == "ortkiln":
        import ortkiln

        ortkiln.register()
        devices = [d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task"]
        settings.add_provider_for_devices(devices, provider_options)
    session = ort.InferenceSession(model, settings, enable_fallback=0)
    ready = time.time()

    runs = []
    for file in inputs:
        feeds, samples = dict(np.load(file)), []
        session.run(None, feeds)
        deadline = time.perf_counter() + float(seconds)
        while (before := time.perf_counter()) < deadline:
            session.run(None, feeds)
            samples.append(time.perf_counter() - before)
        median = sorted(samples)[len(samples) // 2] if samples else None
        # Unlike ru_maxrss, VmHWM does not inherit the peak of the process that started this one.
        runs.append({"seconds": median, "peak_mib": _read_mib("VmHWM"), "steady_mib": _read_mib("VmRSS")})
    print(json.dumps({"seconds": ready - start, "runs": runs}))


def _read_mib(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


if __name__ == "__main__":
    main(*sys.argv[1:])
