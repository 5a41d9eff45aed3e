"""What LLVM makes of the microkernel. A spill there changes no answer, but can halve the speed."""

import re
import shutil

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import normal, our_session, parse
from ortkiln.backends.cpu import module
from ortkiln.targets import find_target
from processes import run


def inner_loops(listing):
    """The instructions of each loop without branches."""
    lines = re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE)
    positions = {address: position for position, (address, _) in enumerate(lines)}
    for end, (_, text) in enumerate(lines):
        if jump := re.match(r"j\w+ +(?:0x)?([0-9a-f]+)", text):
            body = [text for _, text in lines[positions.get(jump[1], end) : end]]
            if not any(text.startswith("j") for text in body):
                yield body


@pytest.mark.skipif(not shutil.which("objdump"), reason="there is no disassembler")
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_sums_stay_in_registers_beside_an_epilogue_with_many_constants(target, rng, monkeypatch, tmp_path):
    if not find_target(target).runs_here:
        pytest.skip(f"this processor cannot run {target}")
    libraries, encode = [], module.encode_program
    monkeypatch.setattr(module, "encode_program", lambda *parts: libraries.extend(parts[2]) or encode(*parts))
    model = parse(
        """g (float[N, 512, L] x, float[M, 384] rows, uint8[M, 64] bytes)
            => (float[N, 512, ?] y, float[M, 1536] z, int32[M, 64] long, int32[M, 64] short, int32[M, 64] widened) {
            long = MatMulInteger(bytes, small)  short = MatMulInteger(bytes, middling)
            widened = MatMulInteger(bytes, large)
            c = Conv<strides=[2]>(x, filters)  y = Gelu(c)
            p = MatMul(rows, w)  b = Add(p, bias)  z = Gelu(b)
        }""",
        filters=normal(rng, 512, 512, 3),
        w=normal(rng, 384, 1536),
        bias=normal(rng, 1536),
        small=rng.integers(-7, 7, (64, 64), np.int8),
        middling=rng.integers(-40, 40, (64, 64), np.int8),
        large=rng.integers(-128, 128, (64, 64), np.int8),
    )
    our_session(model, target_cpu=target, cache=0)
    loops, library = [], tmp_path / "kernels.so"
    for contents in libraries:
        library.write_bytes(contents)
        loops += inner_loops(run("objdump", "--disassemble", "--no-show-raw-insn", library).stdout)

    products = [loop for loop in loops if any(re.match("prefetcht0|vpmaddubsw", text) for text in loop)]

    assert products
    assert not [text for loop in products for text in loop if re.match(r"vmov\w+ +%[yz]mm\d+,.*\(%r[sb]p\)", text)]


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_rounding_needs_no_c_library_on_the_first_x86_64(name, dtype):
    if not find_target("x86-64").runs_here:
        pytest.skip("this processor cannot run x86-64")
    model = parse(f"g ({name}[N] x) => ({name}[N] down, {name}[N] up) {{ down = Floor(x)  up = Ceil(x) }}")
    sizes = np.array([0, 1e-30, 0.3, 0.5, 0.7, 1, 1.5, 2.5, 2**23 - 0.5, 2**52 - 0.5, 1e30, np.inf], dtype)
    x = np.concatenate([sizes, -sizes])

    down, up = our_session(model, target_cpu="x86-64").run(None, {"x": np.append(x, dtype("nan"))})

    assert (down[:-1].tobytes(), up[:-1].tobytes()) == (np.floor(x).tobytes(), np.ceil(x).tobytes())
    assert np.isnan([down[-1], up[-1]]).all()


@pytest.mark.parametrize("target", ["x86-64", "aarch64", "riscv64"])
def test_every_architecture_links_without_a_c_library(target, tmp_path):
    steps = "a = Floor(x) b = Ceil(x) c = Sqrt(x) d = Round(x) e = Mod<fmod=1>(a, b) f = Pow(c, d) g = Sin(e)"
    model = parse(
        f"""g (double[N] x, float16[N] h) => (double[N] y, float16[N] k, uint64[N] u) {{
            {steps}  y = Add(f, g)  u = Cast<to=13>(x)
            s = Cast<to=1>(x)  t = Ceil(s)  n = Cast<to=10>(t)  k = Mul(h, n)
        }}"""
    )
    onnx.save(model, path := tmp_path / "model.onnx")

    plan = ortkiln.compile(path, tmp_path / "compiled.onnx", target_cpu=target).plan

    assert plan.partitions and not plan.declined
