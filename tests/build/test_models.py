import json
from pathlib import PureWindowsPath

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import our_session, parse
from ortkiln import build
from ortkiln.build import many, rules
from ortkiln.build.fingerprints import fingerprint
from ortkiln.cli import main
from ortkiln.engines.engines import Engines
from ortkiln.models.model import load_model

X = np.ones(512, np.float32)


def names(results):
    return [result.name for result in results]


def assert_scales_by(compiled, weight):
    assert [node.op_type for node in onnx.load(compiled).graph.node] == ["EPContext"]
    np.testing.assert_array_equal(our_session(compiled).run(None, {"x": X})[0], np.arange(512) * weight)


@pytest.fixture
def compile_many(out, threads):
    return lambda models, *args, **options: ortkiln.compile_many(models, out, *args, executor=threads, **options)


def test_only_a_changed_model_is_compiled_again(compile_many, out, tmp_path, save_model):
    folder = tmp_path / "mes modèles"
    save_model(folder / "a.onnx")
    save_model(folder / "sub/b.onnx", 3, data="b.bin")

    assert names(compile_many(folder).built) == ["a.iree-cpu.onnx", "sub/b.iree-cpu.onnx"]
    assert not compile_many(f"{folder}/", " IREE-CPU").built

    (folder / "sub/b.bin").write_bytes((np.arange(512, dtype="f4") * 5).tobytes())
    assert names(compile_many([folder]).built) == ["sub/b.iree-cpu.onnx"]
    assert_scales_by(out / "a.iree-cpu.onnx", 2)
    assert_scales_by(out / "sub/b.iree-cpu.onnx", 5)


def test_options_and_versions_are_in_the_stamp(compile_many, tmp_path, save_model, monkeypatch):
    model = save_model(tmp_path / "a.onnx")
    assert compile_many(model).built and compile_many(model, cache_limit="2G").built

    monkeypatch.setattr(rules, "_toolchain", rules._toolchain.__wrapped__)
    assert compile_many(model, cache_limit="2G").unchanged
    monkeypatch.setattr(ortkiln, "__version__", "99")
    assert compile_many(model, cache_limit="2G").built
    monkeypatch.setattr(rules.metadata, "version", lambda name: "99")
    assert compile_many(model, cache_limit="2G").built


def test_a_bad_model_fails_alone_and_is_not_tried_again(compile_many, tmp_path, save_model):
    (bad := tmp_path / "bad.onnx").write_text("not a model")
    models = [bad, tmp_path / "absent.onnx", onnx.load(save_model(tmp_path / "good.onnx"))]

    first, second = compile_many(models), compile_many(models)

    assert names(first.built) == ["model_2.iree-cpu.onnx"]
    assert [(a.error == b.error, b.remembered) for a, b in zip(first.failed, second.failed, strict=True)] == [
        (True, True),
        (True, False),
    ]
    save_model(bad)
    assert names(compile_many(models).built) == ["bad.iree-cpu.onnx"]


def test_a_compiler_timeout_is_tried_again(compile_many, tmp_path, save_model):
    model = save_model(tmp_path / "a.onnx")

    results = [compile_many(model, compile_timeout=1e-6, cache=False).failed[0] for _ in range(2)]

    assert "compile_timeout" in results[1].error and not results[1].remembered


def test_a_declined_model_is_remembered_whatever_its_names_say(compile_many):
    model = parse("g (string[1] s) => (string[1] alloc) { alloc = StringConcat(s, s) }")

    assert [compile_many(model).failed[0].remembered for _ in range(2)] == [False, True]


def test_commas_separate_back_ends_as_on_the_command_line(compile_many, tmp_path, save_model):
    assert names(compile_many(save_model(tmp_path / "a.onnx"), "iree-cpu, cpu").built) == [
        "a.iree-cpu.onnx",
        "a.cpu.onnx",
    ]


def test_a_side_file_goes_with_the_output_that_needed_it(compile_many, out, tmp_path, save_model):
    for weight in 2, 3:
        assert compile_many(save_model(tmp_path / "a.onnx", weight), side_file="on").built

    assert len(list(out.glob("*.bin"))) == 1
    assert_scales_by(out / "a.iree-cpu.onnx", 3)


def test_outputs_are_not_taken_for_models(compile_many, out, save_model):
    save_model(out / "a.onnx")

    assert [names(compile_many(out).results) for _ in range(2)] == [["a.iree-cpu.onnx"]] * 2


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a/x/m.onnx", "b/x/m.onnx", "c/n.onnx", "a/x/m.onnx"], ["a/x/m", "b/x/m", "n"]),
        (["a/m.onnx", "a/M.onnx", "a/m"], ["m", "M-2", "m-3"]),
        (["a/what?.onnx", "b/v1.2.onnx"], ["what_", "v1.2"]),
    ],
)
def test_models_get_distinct_names(tmp_path, paths, expected):
    steps = many.plan_many([tmp_path / path for path in paths], tmp_path / "out", "iree-cpu", {})

    assert names(steps) == [f"{name}.iree-cpu.onnx" for name in expected]


def test_windows_drives_tell_models_apart():
    paths = ["C:\\m\\a.onnx", "D:\\m\\a.onnx", "\\\\host\\share\\m\\a.onnx"]
    entries = [many._Listed(path, many._parts(PureWindowsPath(path).parts)) for path in paths]

    assert many._distinct_names(entries) == ["C/m/a", "D/m/a", "__host_share/m/a"]


def test_the_spelling_of_options_is_no_reason_to_build_again(tmp_path):
    def key(**options):
        [step] = build.compile("m", tmp_path / "m.onnx", **options)
        return fingerprint(sorted(step.keywords.items()))

    clean = key(precision="bf16", winograd=False, dims={"N": 2}, cuda=ortkiln.CudaOptions(tf32=False))

    assert key(Precision=' "BF16"\r', winograd="off", dims={"N": "2"}, cuda={"TF32": 0}) == clean
    assert key(precision="bf16", winograd=True, dims={"N": 2}, cuda={"tf32": False}) != clean


def test_mistakes_show_before_any_work(compile_many, out, tmp_path):
    with pytest.raises(ortkiln.OptionError, match="did you mean 'precision'"):
        compile_many("a.onnx", precison="bf16")
    with pytest.raises(ortkiln.ModelError, match=r"no \.onnx file"):
        compile_many(tmp_path)
    assert not out.exists()


def test_rules_chain_and_targets_have_options_of_their_own(run, out, tmp_path, save_model):
    model = build.fetch("m.onnx", save_model(tmp_path / "a.onnx", data="w.bin").as_uri())
    targets = ["iree-cpu", {"backend": "iree-cpu", "target_cpu": "aarch64"}]
    np.savez(inputs := tmp_path / "inputs.npz", x=X)
    steps = [build.compile("m", model, targets, side_file=True), build.check("m.json", model, inputs)]

    assert names(run(steps).built) == ["m.onnx", "m.iree-cpu.onnx", "m.iree-cpu.aarch64.onnx", "m.json"]
    assert_scales_by(out / "m.iree-cpu.onnx", 2)
    assert json.loads((out / "m.json").read_text())["outputs"] == [{"name": "y", "error": 0, "problem": None}]
    [side_file] = set(out.glob("m.iree-cpu.aarch64*")) - {out / "m.iree-cpu.aarch64.onnx"}
    side_file.unlink()
    assert names(run(steps).built) == ["m.iree-cpu.aarch64.onnx"]


def test_a_mismatch_fails_the_check(run, tmp_path, save_model, monkeypatch):
    wrong = load_model(save_model(tmp_path / "wrong.onnx", 3))
    monkeypatch.setattr(Engines, "ours", lambda engines, model, **_: engines.reference(wrong))

    [failure] = run(build.check("m.json", save_model(tmp_path / "a.onnx"))).failed

    assert "'y' differs from the CPU provider's" in failure.error


def test_the_command_lists_failures(out, tmp_path, save_model, capsys):
    save_model(tmp_path / "in/good.onnx")
    (tmp_path / "in/[bad].onnx").write_text("not a model")

    def command(*flags):
        with pytest.raises(SystemExit, match="1"):
            main(["build", str(tmp_path / "in"), "-o", str(out), "--backend", "iree-cpu", "-j", "1", *flags])
        return capsys.readouterr().out

    text = command()
    assert "failed: [bad].iree-cpu.onnx: cannot load" in text and "1 built, 0 unchanged, 1 failed" in text
    assert [result["status"] for result in json.loads(command("--json"))["results"]] == ["failed", "unchanged"]
    assert_scales_by(out / "good.iree-cpu.onnx", 2)


def test_a_dask_cluster_compiles(out, tmp_path, save_model):
    from distributed import Client, LocalCluster

    models = [save_model(tmp_path / f"{weight}.onnx", weight) for weight in (2, 3)]
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=2, host="127.0.0.1", **quiet) as cluster,
        Client(cluster) as client,
    ):
        report = ortkiln.compile_many(models, out, executor=client.get_executor())
        assert client.submit(sum, [1, 2]).result() == 3  # It is still open.

    assert len(report.built) == 2, str(report)
    assert_scales_by(out / "3.iree-cpu.onnx", 3)
