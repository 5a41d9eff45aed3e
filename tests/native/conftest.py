import os
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

from processes import ROOT, cmake_build, run


@pytest.fixture(scope="session")
def ort_headers():
    if sys.platform != "linux":
        pytest.skip("the C hosts link the libonnxruntime.so of ONNX Runtime's Linux wheel")
    folder = os.environ.get("ORTKILN_TEST_ORT_HEADERS") or ROOT / "build" / "onnxruntime"
    header = next(Path(folder).expanduser().absolute().rglob("onnxruntime_c_api.h"), None)
    if header is None:
        pytest.skip(f"ONNX Runtime's C headers are not under {folder}; see docs/internals/testing.md")
    return header.parent


@pytest.fixture(scope="session")
def ort_library(ort_headers, tmp_path_factory):
    """The wheel's C library, under the name by which programs load it."""
    link = tmp_path_factory.mktemp("onnxruntime") / "libonnxruntime.so.1"
    link.symlink_to(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")))
    return link


@pytest.fixture(scope="session")
def example(ort_headers, ort_library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    cmake_build(ROOT / "examples" / "c", folder, f"-DORT_INCLUDE_DIR={ort_headers}", f"-DORT_LIBRARY={ort_library}")
    return folder / "run_model"


@pytest.fixture(scope="session")
def host(ort_headers, ort_library, tmp_path_factory):
    program = tmp_path_factory.mktemp("host") / "host"
    source = Path(__file__).with_name("host.c")
    run("cc", source, f"-I{ort_headers}", ort_library, f"-Wl,-rpath,{ort_library.parent}", "-pthread", "-o", program)
    return program
