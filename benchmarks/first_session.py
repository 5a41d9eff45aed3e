"""Creates one session in a fresh process, runs it once, and prints what that cost. It imports little on purpose."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort


def main(provider: str, model: str, inputs: str, threads: str) -> None:
    start = time.time()
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = int(threads)
    if provider == "ortkiln":
        import ortkiln

        ortkiln.register()
        devices = [d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task"]
        settings.add_provider_for_devices(devices, {"threads": threads})
    session = ort.InferenceSession(model, settings, enable_fallback=0)
    ready = time.time()
    session.run(None, dict(np.load(inputs)))

    # Unlike ru_maxrss, VmHWM does not inherit the peak of the process that started this one.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    print(json.dumps({"start": start, "ready": ready, "peak_kib": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
