"""Builds kernels.c, calls it from a model, and compares the result with NumPy's."""

import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort

import ortkiln

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "com.iree" : 1]>
example (float[rows, 100] x) => (float[rows, 100] y) <int64 zero = {0}, int64 seven = {7}, int64 eight = {8}> {
    shape = Shape(x)
    row_count = Gather(shape, zero)
    rounded_up = Add(row_count, seven)
    groups = Div(rounded_up, eight)
    y = com.iree.ExternDispatch<
        kernel_name = "clamped_sums", kernel_object = "kernels_{arch}.o", push_constants = ["$1", "100"],
        workgroup_size = [8, 1, 1], workgroup_count = ["$2", "1", "1"]
    >(x, row_count, groups)
}
"""

with tempfile.TemporaryDirectory() as folder:
    flags = ["-c", "-O2", "-fPIC", "-ffreestanding", "-fno-stack-protector"]
    output = Path(folder, f"kernels_{platform.machine()}.o")
    subprocess.run(["cc", *flags, Path(__file__).with_name("kernels.c"), "-o", output], check=True)

    ortkiln.register()
    device = next(d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task")
    options = ort.SessionOptions()
    options.add_provider_for_devices([device], {"extern_kernel_path": folder})
    session = ort.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString(), options)

x = np.random.default_rng(0).standard_normal((37, 100), np.float32)
[y] = session.run(None, {"x": x})

sums = np.cumsum(x, axis=1)
np.testing.assert_allclose(y, sums - np.minimum.accumulate(np.minimum(sums, 0), axis=1), atol=1e-4)
print(f"The kernel's {len(y)} rows match NumPy's.")
