"""Times a call of a one-node model, which is nearly all overhead, beside a plain call of ONNX Runtime."""

from __future__ import annotations

import statistics

import numpy as np
import onnx.parser
import onnxruntime as ort

import ortkiln
from ortkiln.engines.timing import ROUNDS, time_rounds

_MODEL = '<ir_version: 10, opset_import: ["" : 21]> g (float[16] a, float[16] b) => (float[16] y) { y = Add(a, b) }'


def main() -> None:
    model = onnx.parser.parse_model(_MODEL).SerializeToString()
    feeds = {name: np.arange(16, dtype=np.float32) for name in "ab"}
    plain = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    session = ortkiln.Session(model, "iree-cpu")
    prepared = session.prepare(feeds)
    for outputs in session.run(feeds), prepared.run():
        np.testing.assert_array_equal(outputs["y"], *plain.run(None, feeds))

    calls = {
        "ONNX Runtime's CPU provider": lambda: plain.run(None, feeds),
        "Session.run on iree-cpu": lambda: session.run(feeds),
        "Prepared.run on iree-cpu": lambda: prepared.run(),
    }
    rounds = time_rounds(list(calls.values()), ROUNDS)
    print(f"A 16-element Add; medians of {ROUNDS} rounds, with the span of the rounds' ratios")
    for name, seconds in zip(calls, rounds, strict=True):
        ratios = np.divide(seconds, rounds[0])
        span = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{name:28}{statistics.median(seconds) * 1e6:6.1f} us  {np.median(ratios):.2f}x ({span})")


if __name__ == "__main__":
    main()
