"""One compiled model for several targets, whose weights are stored once and packed by a program."""

import platform
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import ortkiln
from compiled_models import compile_to_bytes, embedded_archive, load
from helpers import assert_same, cpu_session, normal, parse
from ortkiln.backends.cpu import packer, weights
from ortkiln.backends.selection import for_each_target
from ortkiln.errors import CompileError
from ortkiln.options import parse_options
from ortkiln.store import native_code
from ortkiln.targets import TARGETS, find_target

W = np.arange(400 * 300, dtype=np.float32).reshape(400, 300) % 11
MODEL = parse("g (float[N, 400] x) => (float[N, 300] y) { y = MatMul(x, w) }", w=W)
LOWEST = next(target.name for target in reversed(TARGETS) if target.runs_here)


def assert_works(session):
    np.testing.assert_array_equal(session.run(None, {"x": np.eye(3, 400, dtype="f4")})[0], W[:3])


def test_the_best_code_that_runs_is_loaded_and_the_weights_are_stored_once(remove_compiler, monkeypatch):
    best = find_target("host").name
    data = compile_to_bytes(MODEL, target_cpu=f"riscv64, {LOWEST} host")
    names = [target["target"] for target in embedded_archive(data).content["code"]["targets"]]
    remove_compiler()
    monkeypatch.delattr(weights, "constant_value")
    loaded, original = [], native_code.ArchivedPartition
    monkeypatch.setattr(
        native_code, "ArchivedPartition", lambda *args: loaded.append(names[args[1]]) or original(*args)
    )

    assert_works(load(data))
    assert_works(load(data, target_cpu=f"riscv64,{LOWEST}"))
    assert loaded == [best, LOWEST]
    assert len(data) < 1.5 * W.nbytes


@pytest.mark.parametrize(
    ("driver", "name", "given", "expected"),
    [
        ("local-task", "target_cpu", "x86_64,X86-64-v4,x86-64", "x86-64-v4 x86-64"),
        ("local-task", "target_cpu", "fleet", "x86-64-v4-vnni x86-64-v4 x86-64-v3-vnni x86-64-v3 aarch64-dot"),
        ("cuda", "target_arch", "sm_70, sm_89,sm80", "sm_89 sm_80 sm_70"),
        ("vulkan", "target_arch", "portable,portable+fp64", "portable+fp64 portable"),
    ],
)
def test_a_list_is_ordered_with_the_best_first(driver, name, given, expected):
    listed = for_each_target(driver, parse_options({name: given}))

    assert [getattr(options, name) for options in listed] == expected.split()


def test_a_variant_that_is_compiled_later_shares_the_packed_weights(monkeypatch):
    text = "g (float[N, 400] x, float[M, 300] b) => (float[K, 300] y) { p = MatMul(x, w)  y = Add(p, b) }"
    session = load(compile_to_bytes(parse(text, w=W)))
    monkeypatch.delattr(weights, "constant_value")

    [y] = session.run(None, {"x": np.eye(3, 400, dtype="f4"), "b": np.ones((1, 300), "f4")})

    np.testing.assert_array_equal(y, W[:3] + 1)


def test_a_list_of_gpus_gives_code_for_each(tmp_path):
    output = ortkiln.compile(MODEL, tmp_path / "model.onnx", "iree-hip", target_arch="gfx942,gfx1100").output

    content, buffers = embedded_archive(output.read_bytes())
    [programs] = content["code"]["programs"].values()
    modules = [bytes(buffers[each["variants"][0]["module"]]) for each in programs]
    assert [(b"gfx942" in module, b"gfx1100" in module) for module in modules] == [(True, False), (False, True)]
    assert output.stat().st_size < 1.5 * W.nbytes


def test_weights_whose_packing_does_not_compile_are_stored_packed(monkeypatch, capfd):
    def fail(*arguments):
        raise CompileError("no kernel")

    monkeypatch.setattr(packer, "compile_packer", fail)

    assert_works(load(compile_to_bytes(MODEL)))
    assert "stores a compiled model's weights twice" in capfd.readouterr().err


def test_the_packer_transforms_filters_and_converts_types(rng):
    model = parse(
        """g (float[1, 64, 24, 24] x) => (float[1, 64, 24, 40] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, filters)  w = Cast<to = 1>(halves)  y = MatMul(c, w)
        }""",
        filters=normal(rng, 64, 64, 3, 3) / 24,
        halves=(normal(rng, 24, 40) / 5).astype(np.float16),
    )
    feed = {"x": normal(rng, 1, 64, 24, 24)}

    np.testing.assert_allclose(
        load(compile_to_bytes(model)).run(None, feed)[0], cpu_session(model).run(None, feed)[0], atol=1e-4
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux")
def test_the_library_finds_the_features_that_linux_lists():
    listed = {*Path("/proc/cpuinfo").read_text().split(), platform.machine()}

    for target in TARGETS:
        assert target.runs_here == ({target.architecture, *target.needs} <= listed), target.name


@pytest.mark.parametrize(("source", "written"), [(3, 4), (9, 9)])
def test_the_source_s_ir_version_is_kept(source, written, tmp_path):
    model = parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
    model.ir_version, model.opset_import[0].version = source, 8

    output, feed = ortkiln.compile(model, tmp_path / "model.onnx").output, {"x": np.float32([-1, 2])}

    assert onnx.load(output).ir_version == written
    assert_same(load(output).run(None, feed), [np.float32([0, 2])])


def test_compile_fails_if_all_that_it_could_take_is_too_small(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { r = Relu(x)  y = ai.onnx.ml.Binarizer(r) }")
    model.opset_import.add(domain="ai.onnx.ml", version=3)

    with pytest.raises(ortkiln.CompileError, match="nothing would be compiled"):
        ortkiln.compile(model, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
