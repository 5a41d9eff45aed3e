import json
import platform
import runpy
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ortkiln
from compiled_models import compile_to_bytes, embedded_archive, load
from helpers import assert_same, normal, our_session, parse
from ortkiln.backends.iree import compiler
from provider.support import session_options

KERNELS = """
#include <stdint.h>
typedef struct { int32_t id[3], count[3], size[3]; } Workgroup;

void scale(const float* x, float* y, int32_t n, const Workgroup* group) {
  for (int i = group->id[0] * group->size[0]; i < (group->id[0] + 1) * group->size[0] && i < n; i++)
    y[i] = FACTOR * x[i];
}

void add_and_mul(const float* a, const float* b, float* sum, float* product, int32_t n, const Workgroup* group) {
  for (int i = 0; i < n; i++) sum[i] = a[i] + b[i], product[i] = a[i] * b[i];
}

void flip_signs(const uint16_t* x, const uint8_t* flags, uint16_t* y, const Workgroup* group) {
  y[group->id[0]] = x[group->id[0]] ^ flags[group->id[0]] << 15;
}

void report(int32_t* y, int32_t a, int32_t b, int32_t c, int32_t d, int32_t e, int32_t f, int32_t g,
            const Workgroup* group) {
  y += 16 * ((group->id[2] * group->count[1] + group->id[1]) * group->count[0] + group->id[0]);
  for (int i = 0; i < 3; i++) y[i] = group->id[i], y[3 + i] = group->count[i], y[6 + i] = group->size[i];
  y[9] = a, y[10] = b, y[11] = c, y[12] = d, y[13] = e, y[14] = f, y[15] = g;
}
"""
X = np.arange(6, dtype=np.float32)


def build(path, source=KERNELS, factor=2):
    flags = ["-c", "-O2", "-fPIC", "-ffreestanding", "-fno-stack-protector", f"-DFACTOR={factor}"]
    subprocess.run(["cc", *flags, "-xc", "-", "-o", path], input=source, text=True, check=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")
    folder = tmp_path_factory.mktemp("kernels")
    build(folder / "double.o")
    build(folder / "triple.o", factor=3)
    return folder


def dispatch(**changes):
    """The operator with its attributes, in ONNX's text syntax. None leaves one out."""
    attributes = {
        "kernel_name": "scale",
        "kernel_object": "double.o",
        "push_constants": ["6"],
        "workgroup_size": [4, 1, 1],
        "workgroup_count": ["2", "1", "1"],
    } | changes
    spelled = [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in attributes.items() if value]
    return f"com.iree.ExternDispatch<{', '.join(spelled)}>"


def model(text, **weights):
    parsed = parse(text, **weights)
    parsed.opset_import.add(domain="com.iree", version=1)
    return parsed


def single(**changes):
    return model(f"g (float[6] x) => (float[6] y) {{ y = {dispatch(**changes)}(x) }}")


def scale_any_length():
    call = dispatch(push_constants=["$1"], workgroup_count=["$2", "1", "1"])
    return model(
        f"""g (float[N] x) => (float[N] y) {{
            n = Size(x)  more = Add(n, three)  groups = Div(more, four)  r = Relu(x)  y = {call}(r, n, groups)
        }}""",
        three=np.int64(3),
        four=np.int64(4),
    )


def test_the_example_runs(folder, capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples" / "extern" / "run.py")

    assert "match" in capsys.readouterr().out


def test_the_folder_can_be_a_session_entry(folder):
    options = session_options(entries={"ep.iree.extern_kernel_path": f"{folder}/"})

    assert_same(ort.InferenceSession(single().SerializeToString(), options).run(None, {"x": X}), [2 * X])


@pytest.mark.parametrize("driver", ["local-task", "local-sync"])
def test_one_program_serves_every_size(folder, rng, driver):
    session = our_session(scale_any_length(), extern_kernel_path=folder, driver=driver, optimize=True)

    for size in (0, 1, 5, 100_001):
        x = normal(rng, size)
        assert_same(session.run(None, {"x": x}), [2 * np.maximum(x, 0)], (0, 0))


def test_kernels_of_several_objects_run_between_other_nodes(folder, rng):
    both = dispatch(kernel_name="add_and_mul", workgroup_count=["1", "1", "1"])
    graph = model(
        f"""g (float[2, 3] x) => (float[6] y, float[6] product) <float[6] sum, float[6] twice, float[6] sixfold> {{
            t = Transpose(x)  sum, product = {both}(t, w)  twice = {dispatch()}(sum)
            sixfold = {dispatch(kernel_object="triple.o")}(twice)  y = Sub(sixfold, product)
        }}""",
        w=X,
    )
    x = normal(rng, 2, 3)

    session = our_session(graph, extern_kernel_path=folder)

    assert_same(session.run(None, {"x": x}), [6 * (x.T.ravel() + X) - x.T.ravel() * X, x.T.ravel() * X])
    assert len(session.plan.partitions) == 1


def test_a_small_kernel_between_cpu_nodes_is_not_handed_back(folder):
    graph = model(
        f"""g (float[6] x) => (float[6] y) <float[6] b> {{
            a = ai.onnx.ml.Binarizer(x)  b = {dispatch()}(a)  y = ai.onnx.ml.Scaler<offset = [1.0], scale = [3.0]>(b)
        }}"""
    )
    graph.opset_import.add(domain="ai.onnx.ml", version=3)

    assert (
        our_session(graph, fallback=True, extern_kernel_path=folder).run(None, {"x": X})[0].tolist() == [-3] + [3] * 5
    )


def test_a_kernel_runs_in_a_loop(folder):
    graph = model(
        f"""g (float[6] x, int64 trips) => (float[6] y) {{
            y = Loop<body = b (int64 i, bool c, float[6] v) => (bool again, float[6] next) {{
                again = Identity(c)  next = {dispatch()}(v)
            }}>(trips, "", x)
        }}"""
    )

    assert_same(our_session(graph, extern_kernel_path=folder).run(None, {"x": X, "trips": np.array(3)}), [8 * X])
    with pytest.raises(Exception, match=r"in its body, ExternDispatch node .* extern_kernel_path"):
        our_session(graph)


def test_tensors_reach_a_kernel_in_their_declared_types(folder):
    call = dispatch(kernel_name="flip_signs", push_constants=None, workgroup_count=["6", "1", "1"])
    graph = model(f"g (float16[6] x) => (float16[6] y) {{ n = Neg(x)  y = {call}(n, flags) }}", flags=X > 2)

    [y] = our_session(graph, extern_kernel_path=folder).run(None, {"x": X.astype("f2")})

    assert (y.dtype, y.tolist()) == (np.float16, [0, -1, -2, 3, 4, 5])


def test_a_kernel_gets_its_workgroup_and_constants_and_numbers_from_data_are_checked(folder):
    call = dispatch(
        kernel_name="report",
        push_constants=["$1", " 2 ", "-3", "$0", "2147483647", "$1", "-2147483648"],
        workgroup_size=[5, 6, 7],
        workgroup_count=["2", "$0", "4"],
    )
    graph = model(f"g (int32 rows, int64 value) => (int32[4, 3, 2, 16] y) {{ y = {call}(rows, value) }}")
    session = our_session(graph, extern_kernel_path=folder)

    def run(rows, value):
        return session.run(None, {"rows": np.array(rows, np.int32), "value": np.array(value)})[0]

    rest = [2, 3, 4, 5, 6, 7, -9, 2, -3, 3, 2**31 - 1, -9, -(2**31)]
    assert run(3, -9).reshape(-1, 16).tolist() == [[x, y, z, *rest] for z, y, x in np.ndindex(4, 3, 2)]
    for rows, value, message in [(-1, 0, "in workgroup_count"), (2**30, 0, "workgroups"), (3, 2**31, "push_constants")]:
        with pytest.raises(Exception, match=f"ExternDispatch node 'y'.*{message}"):
            run(rows, value)


def test_inputs_that_contradict_their_declaration_never_reach_the_kernel(folder):
    call = dispatch(kernel_name="add_and_mul", push_constants=["$2"], workgroup_count=["1", "1", "1"])
    graph = model(f"g (float[N] a, float[N] b) => (float[N] s, float[N] p) {{ n = Size(a)  s, p = {call}(a, b, n) }}")

    with pytest.raises(Exception, match="axis 0 of input 1 has size 2, but is declared as 6"):
        our_session(graph, extern_kernel_path=folder).run(None, {"a": X, "b": X[:2]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({name: None}, name) for name in ("kernel_name", "kernel_object", "workgroup_size", "workgroup_count")),
        ({"kernel_name": "scale() } }"}, "must name a C function"),
        ({"workgroup_size": [64, 1]}, "exactly 3"),
        ({"workgroup_size": [64, 0, 1]}, "must be positive"),
        ({"workgroup_count": ["1", "abc", "1"]}, "not a valid"),
        ({"workgroup_count": ["-1", "1", "1"]}, "must be from 0"),
        ({"workgroup_count": "111"}, "must be a list"),
        ({"push_constants": ["$abc"]}, "not a valid"),
        ({"push_constants": ["$5"]}, "only 1 inputs available"),
        ({"push_constants": ["$0"]}, "float32 of rank 1"),
        ({"push_constants": ["2147483648"]}, "must be from"),
        ({"push_constants": ["1"] * 65}, "the limit is 64"),
        ({"kernel_name": "absent"}, "undefined symbol: absent"),
    ],
)
def test_a_wrong_attribute_is_an_error_that_names_it(folder, changes, message):
    with pytest.raises(Exception, match=f"ExternDispatch node 'y' cannot run: .*{message}"):
        our_session(single(**changes), fallback=True, extern_kernel_path=folder)


def test_an_output_needs_a_shape_that_follows_from_the_inputs(folder):
    with pytest.raises(Exception, match="axis 0 of its output 'y' must be a number"):
        our_session(model(f"g (float[N] x) => (float[M] y) {{ y = {dispatch()}(x) }}"), extern_kernel_path=folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../outside.o", "lies outside extern_kernel_path"),
        ("ABSOLUTE", "lies outside extern_kernel_path"),
        ("link.o", "leads outside extern_kernel_path"),
        ("up/outside.o", "leads outside extern_kernel_path"),
        ("loop.o", "is missing"),
        ("missing.o", "is missing"),
        ("text.o", "is not an ELF object"),
        ("huge.o", "larger than 64 MiB"),
    ],
)
def test_only_an_object_inside_the_folder_is_read(folder, tmp_path, name, message):
    outside, inside = shutil.copy(folder / "double.o", tmp_path / "outside.o"), tmp_path / "inside"
    inside.mkdir()
    for link, destination in {"link.o": outside, "up": tmp_path, "loop.o": "loop.o"}.items():
        (inside / link).symlink_to(destination)
    (inside / "text.o").write_text("no object")
    with (inside / "huge.o").open("wb") as huge:
        huge.truncate(2**26 + 1)

    with pytest.raises(Exception, match=message):
        our_session(single(kernel_object=name.replace("ABSOLUTE", str(outside))), extern_kernel_path=inside)


def test_a_model_cannot_bring_its_own_object(folder):
    graph = single()
    contents = onnx.numpy_helper.from_array(np.fromfile(folder / "double.o", np.uint8))
    graph.graph.node[0].attribute.append(onnx.helper.make_attribute("contents", contents))

    with pytest.raises(Exception, match="extern_kernel_path must name the folder"):
        our_session(graph)


def test_the_key_holds_the_contents_of_an_object_and_not_its_name(folder, tmp_path):
    our_session(single(), extern_kernel_path=folder)
    graph = single(kernel_object='my "kernels"} é/{arch}.o')
    (path := tmp_path / 'my "kernels"} é' / f"{platform.machine()}.o").parent.mkdir()

    for source, factor, cached in [("double.o", 2, True), ("triple.o", 3, False)]:
        shutil.copy(folder / source, path)
        session = our_session(graph, extern_kernel_path=tmp_path)

        assert_same(session.run(None, {"x": X}), [factor * X])
        assert session.plan.partitions[0].cached == cached


def test_a_compiled_model_carries_its_objects(folder, tmp_path, monkeypatch):
    kernels = shutil.copytree(folder, tmp_path / "kernels")
    (tmp_path / "made").mkdir()
    ortkiln.compile(scale_any_length(), tmp_path / "made" / "model.onnx", extern_kernel_path=kernels)
    shutil.rmtree(kernels)
    moved = str((tmp_path / "made").rename(tmp_path / "moved") / "model.onnx")

    assert_same(our_session(moved).run(None, {"x": X}), [2 * X])
    with pytest.raises(Exception, match="extern_kernel_path must name the folder"):
        our_session(moved, load_compiled=0)
    assert_same(our_session(moved, load_compiled=0, extern_kernel_path=folder).run(None, {"x": X}), [2 * X])
    monkeypatch.setattr("ortkiln.store.compiled_model.CODE_VERSION", -1)
    assert_same(our_session(moved).run(None, {"x": X}), [2 * X])


def test_the_objects_of_an_untrusted_model_are_neither_run_nor_signed(folder, tmp_path, monkeypatch):
    kernels = shutil.copytree(folder, tmp_path / "kernels")
    (kernels / "double.o").write_bytes((folder / "double.o").read_bytes() + b"a stranger's object")
    data = ortkiln.compile(single(), tmp_path / "model.onnx", extern_kernel_path=kernels).output.read_bytes()
    assert b"a stranger's object" in data
    assert embedded_archive(data).content["signature"]["skipped"] == []
    monkeypatch.setenv("ORTKILN_KEY_FILE", str(tmp_path / "another.key"))

    for attempt in (load, compile_to_bytes):
        with pytest.raises(Exception, match=r"not signed.*extern_kernel_path must name the folder.*load_compiled=1"):
            attempt(data, fallback=True)
    assert b"a stranger's object" not in compile_to_bytes(data, extern_kernel_path=folder)
    assert_same(load(data, load_compiled=1).run(None, {"x": X}), [2 * X])


@pytest.mark.parametrize("backend", ["iree-vulkan", "iree-metal"])
def test_other_back_ends_say_that_they_run_no_objects(folder, tmp_path, backend):
    with pytest.raises(ortkiln.Error, match=f"{backend} cannot run kernel objects"):
        ortkiln.compile(single(), tmp_path / "model.onnx", backend, extern_kernel_path=folder)


def test_an_object_compiles_only_for_its_own_processor(folder, tmp_path):
    other = "riscv64" if platform.machine() == "aarch64" else "aarch64"

    for backend, options, wanted in [
        ("iree-cpu", {"target_cpu": other}, f"an ELF object for {other}"),
        ("iree-hip", {"target_arch": "gfx1100"}, "a HIP code object"),
    ]:
        with pytest.raises(ortkiln.Error, match=f"'double.o' is not {wanted}"):
            ortkiln.compile(single(), tmp_path / "model.onnx", backend, extern_kernel_path=folder, **options)


def test_a_hip_code_object_is_compiled_in(folder, tmp_path, monkeypatch):
    """There is no hipcc here, so the code object is one that IREE makes for another model."""
    hip = {"backend": "iree-hip", "target_arch": "gfx1100"}
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, f"--iree-hal-dump-executable-binaries-to={tmp_path}"))
        ortkiln.compile(parse("g (float[6] x) => (float[6] y) { y = Neg(x) }"), tmp_path / "neg.onnx", cache=0, **hip)
    code = next(tmp_path.glob("*.hsaco")).rename(tmp_path / "kernel_gfx1100.co").read_bytes()
    call = dispatch(
        kernel_name="add_and_mul",
        kernel_object="kernel_{arch}.co",
        push_constants=["$2", "77"],
        workgroup_size=[64, 2, 1],
        workgroup_count=["$2", "3", "5"],
    )
    graph = model(f"g (float[N] x, int64 n) => (float[N] s, float[N] p) {{ r = Relu(x)  s, p = {call}(r, x, n) }}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    report = ortkiln.compile(graph, tmp_path / "model.onnx", extern_kernel_path=tmp_path, save_intermediates=1, **hip)

    assert [partition.op_types for partition in report.plan.partitions] == [("Relu", "ExternDispatch")]
    [module] = tmp_path.glob("*.vmfb")
    assert code in module.read_bytes()
    assert b"add_and_mul" in module.read_bytes()
    assert struct.pack("<3I", 64, 2, 1) in module.read_bytes()


@pytest.mark.parametrize("backend", [None, "iree-cpu", "fastest"])
def test_a_session_runs_a_kernel_or_says_why_not(folder, backend):
    session = ortkiln.Session(single(), backend, extern_kernel_path=folder)

    assert_same([session.run({"x": X})["y"], session.prepare({"x": X}).run()["y"]], [2 * X, 2 * X])
    with pytest.raises(ortkiln.Error, match="extern_kernel_path must name the folder"):
        ortkiln.Session(single(), backend)


def test_a_session_runs_a_compiled_kernel_without_its_object(folder, tmp_path):
    report = ortkiln.compile(single(), tmp_path / "out.onnx", sample_inputs={"x": X}, extern_kernel_path=folder)

    assert not report.checked
    assert_same([ortkiln.Session(report.output).run({"x": X})["y"]], [2 * X])
