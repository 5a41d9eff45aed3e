"""Installs outside the checkout. These tests need the package index."""

import json
import os
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import cpu_session, normal, parse
from processes import ROOT, run

BUILD_TYPE = "ONNXRUNTIME_EP_IREE_CMAKE_BUILD_TYPE"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

LOAD_COMPILED = """
import importlib.util, json, sys
import numpy as np, onnxruntime as ort, ortkiln

assert importlib.util.find_spec("iree") is None and ortkiln.__file__.startswith(sys.prefix)
ortkiln.register()
options = ort.SessionOptions()
options.add_provider_for_devices([next(d for d in ort.get_ep_devices() if d.ep_name == "IREE")], {})
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
print(json.dumps(ort.InferenceSession("compiled.onnx", options).run(None, {"x": np.load("x.npy")})[0].tolist()))
"""


def pip(*arguments, **variables):
    return run(sys.executable, "-m", "pip", *arguments, **variables)


def build_wheel(folder, **variables):
    return pip("wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, ROOT, **variables)


def create_environment(folder):
    """The Python of an empty venv."""
    venv.create(folder, symlinks=os.name != "nt")
    return Path(sysconfig.get_path("scripts", "venv", {"base": folder}), Path(sys.executable).name)


@pytest.fixture
def model(tmp_path, rng):
    text = "g (float[N, 19] x) => (float[N, 7] y) { p = MatMul(x, w)  y = Tanh(p) }"
    onnx.save(parse(text, w=normal(rng, 19, 7)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_the_small_install_loads_a_compiled_model_without_any_compiler_or_iree(model, tmp_path, rng):
    build_wheel(tmp_path, **{BUILD_TYPE: ""})
    [wheel] = tmp_path.glob("ortkiln-*-py3-none-*.whl")
    python = create_environment(tmp_path / "small")
    install = ("--python", python, "install", "--no-compile")
    pip(*install, "--no-deps", wheel, PATH="")
    pip(*install, *(name for name in PROJECT["dependency-groups"]["runtime"] if "iree" not in name), PATH="")
    ortkiln.compile(model, tmp_path / "compiled.onnx")
    np.save(tmp_path / "x.npy", x := normal(rng, 3, 19))

    result = run(python, "-c", LOAD_COMPILED, cwd=tmp_path, PATH="", ORTKILN_CACHE_DIR=tmp_path / "empty")

    [expected] = cpu_session(model).run(None, {"x": x})
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)
    command = ("run", "compiled.onnx", "--input", "x=x.npy", "-o", "y.npz")
    run(python.with_name("ortkiln"), *command, cwd=tmp_path, PATH="", ORTKILN_CACHE_DIR=tmp_path / "empty")
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], expected, atol=1e-5)
    with zipfile.ZipFile(wheel) as archive:
        assert {"ortkiln/py.typed", "onnxruntime_ep_iree/py.typed"} <= {*archive.namelist()}
        [shim] = [name for name in archive.namelist() if name.startswith("ortkiln/_shim.")]
        assert b".debug_info" not in archive.read(shim)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git clone")
@pytest.mark.skipif(sys.platform != "linux", reason="debugging information is looked for in an ELF file")
def test_a_debug_install_from_a_git_url_runs_the_benchmark(model, tmp_path):
    python = create_environment(tmp_path / "full")
    pip("--python", python, "install", "--no-deps", "--no-compile", f"git+{ROOT.as_uri()}", **{BUILD_TYPE: " debug"})
    [package] = (tmp_path / "full").glob("lib/*/site-packages/ortkiln")
    (package.parent / "dependencies.pth").write_text(sysconfig.get_path("platlib"))

    result = run(python.with_name("ortkiln"), "bench", model, "--json", cwd=tmp_path)

    assert json.loads(result.stdout).items() >= {"backend": "iree-cpu", "share": 1, "agrees": True}.items()
    assert b".debug_info" in (package / "_shim.so").read_bytes()


def test_an_unknown_build_type_is_refused(tmp_path):
    result = build_wheel(tmp_path, status=1, **{BUILD_TYPE: "Fast"})

    assert f"{BUILD_TYPE} must be" in result.stdout + result.stderr


def test_the_small_install_has_the_versions_of_the_full_one():
    assert {*PROJECT["dependency-groups"]["runtime"]} < {*PROJECT["project"]["dependencies"]}
    assert PROJECT["project"]["version"] == ortkiln.__version__
