import subprocess
import sys

PIPELINE = """
from pathlib import Path

import iree.build
from ortkiln import build

HERE = Path(__file__).parent


@build.rule
def write(output, *sources, text=""):
    output.write_text(text + "".join(source.read_text() for source in sources))


@build.rule
def fail(output):
    raise ValueError("no luck")


@iree.build.entrypoint
def models():
    model = iree.build.fetch_http(name="m.onnx", url=(HERE / "m.onnx").as_uri())
    late = write("late", write("early", text="func.func @f() { return }"))
    source = write("empty.mlir", write("first", text="// A remark.\\n"), late)
    return [*build.compile("m", model), build.check("m.json", "m.onnx"), iree.build.compile(name="e", source=source)[0]]


@iree.build.entrypoint
def broken():
    fine = write("fine")
    return [write("after", fine, write("next", fail("bad"))), write("other", fine)]
"""


def test_our_rules_run_beside_iree_builds_own(out, tmp_path, save_model):
    save_model(tmp_path / "m.onnx")
    (pipeline := tmp_path / "pipeline.py").write_text(PIPELINE)

    def command(*flags):
        target = ["--iree-hal-target-device=cpu", "--iree-llvmcpu-target-cpu=host"]
        arguments = [sys.executable, "-m", "iree.build", pipeline, "--output-dir", out, *target, *flags]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=300)

    assert command("--list").stdout.split() == ["models", "broken"]

    first = command()
    assert first.returncode == 1 and "ValueError: no luck" in first.stderr, first.stderr
    assert sorted(path.name for path in (out / "genfiles/broken").iterdir()) == ["fine", "other"]
    assert (out / "genfiles/models/empty.mlir").read_text() == "// A remark.\nfunc.func @f() { return }"
    assert list(out.glob("bin/models/*.vmfb")), first.stderr
    made = (compiled := out / "bin/models/m.iree-cpu.onnx").stat().st_mtime_ns

    second = command("models")
    assert second.returncode == 0 and str(compiled) in second.stdout, second.stderr
    assert compiled.stat().st_mtime_ns == made
