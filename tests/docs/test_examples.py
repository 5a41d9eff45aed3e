"""Follows each page as a reader would: in a new process, in a folder that holds the files which the pages name."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import manual
from helpers import cpu_session, normal, parse
from ortkiln.backends.gpu.discovery import list_gpus
from ortkiln.provider.registration import has_mlx
from processes import run

NEEDS = {
    "docs/guides/gpus.md": ("a Vulkan device", lambda: list_gpus("vulkan")),
    "docs/guides/mlx.md": ("MLX", has_mlx),
}
SCRIPTS = {name: code for name, text in manual.PAGES.items() if (code := manual.script(text)).strip()}
READER = Path(__file__).with_name("reader.py")


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    model = parse(
        "g (float[batch_size, length, 16] x) => (float[batch_size, length, 16] y) { p = MatMul(x, w)  y = Relu(p) }",
        w=normal(rng, 16, 16),
    )
    x = normal(rng, 1, 4, 16)
    [y] = cpu_session(model).run(None, {"x": x})
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=x)
    for copy in ["a.onnx", "b.onnx", "models/model.onnx", "cases/a/model.onnx", "fault/model.onnx", "fault/inputs.npz"]:
        path = tmp_path / copy
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / ("model.onnx" if path.suffix == ".onnx" else "inputs.npz"), path)
    data = tmp_path / "cases/a/test_data_set_0"
    data.mkdir()
    onnx.save_tensor(numpy_helper.from_array(x), data / "input_0.pb")
    onnx.save_tensor(numpy_helper.from_array(y), data / "output_0.pb")
    return tmp_path


def follow(code, folder, name="page.md", status=0):
    """Gives all that the examples print. The pages share a cache, so that the model compiles once."""
    (folder / "examples.py").write_text(code, "utf-8")
    cache = folder.parent / "manual-cache"
    result = run(sys.executable, READER, "examples.py", name, status=status, cwd=folder, ORTKILN_CACHE_DIR=cache)
    return result.stdout + result.stderr


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_examples_run(name, folder):
    need, is_met = NEEDS.get(name, (None, None))
    if need and not is_met():
        pytest.skip(f"{name} needs {need}")

    printed = follow(SCRIPTS[name], folder, name)

    assert "EP Error" not in printed, "ONNX Runtime fell back to its CPU provider"


def test_a_failing_command_is_found_on_its_line(folder):
    page = [
        "# Title",
        "<!-- not run: it would stop the page -->",
        "```python\nraise SystemExit(3)\n```",
        "```sh\npip install nothing\nortkiln explain \\\n    absent.onnx  # a comment\n```",
    ]

    printed = follow(manual.script("\n".join(page)), folder, status=1)

    assert '"page.md", line 8' in printed
    assert "absent.onnx" in printed
