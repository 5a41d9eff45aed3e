"""Builds the C programs of tests/executor, and real programs for them to start from."""

import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

from compiled_models import compile_to_bytes, embedded_archive
from helpers import our_session, parse
from ortkiln.artifacts.archive import Archive, pack
from ortkiln.backends.cpu import module
from ortkiln.backends.cpu.encoding import encode_program

HARNESSES = Path(__file__).with_name("executor")
EXECUTOR = Path(__file__).parents[1] / "native" / "executor"
LOADER = EXECUTOR.with_name("loader")
MEMORY_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
RUNNING = [
    EXECUTOR / f"{name}.c"
    for name in ("interpreter", "memory", "platform_posix", "program", "reader", "scheduler", "workspace")
]
FUZZ_TARGETS = {
    "steps": [HARNESSES / "fuzz_steps.c", *RUNNING, *(f"-D{f}=limited_{f}" for f in ("malloc", "calloc", "realloc"))],
    "elf": [HARNESSES / "fuzz_elf.c", EXECUTOR / "elf.c"],
    "archive": [HARNESSES / "fuzz_archive.c", *(file for file in LOADER.glob("*.c") if file.stem != "processor")],
}

# All sizes are dynamic or 2, as the fuzz target gives each axis the same.
_MODELS = [
    """g (float[N, M] x, float[M, 2] w, int64[N] at) => (float[N, 2] y, float[N, M] same, float[N, M] rows) {
        product = MatMul(x, w)
        y = Softmax(product)
        same = Identity(x)
        rows = Gather(x, at)
    }""",
    """g (float[N] x, int64[2] shape, bool c) => (float[A, B] filled, int64[1, K] found, float[L] y) {
        filled = ConstantOfShape(shape)
        found = NonZero(x)
        y = If(c) <then_branch = t () => (float[P] a) { a = Concat<axis = 0>(x, x) },
                   else_branch = e () => (float[N] b) { b = Add(x, one) }>
    }""",
    """g (float[N] x, int64 trips, bool c) => (float[L] y, float[T, N] stack) {
        y, stack = Loop(trips, c, x) <body = b (int64 i, bool go, float[P] v) => (bool on, float[Q] w, float[N] s) {
            on = Identity(go)
            w = Concat<axis = 0>(v, x)
            s = Add(x, one)
        }>
    }""",
    """g (float[2] x) => (float[2] y) {
        y = com.iree.ExternDispatch<kernel_name = "kernel", kernel_object = "kernel.o", push_constants = ["2"],
                                    workgroup_size = [1, 1, 1], workgroup_count = ["1", "1", "1"]>(x)
    }""",
]
# It needs every kind of relocation, and an initializer.
_EXTERN_KERNEL = """
volatile float factor;
float scale(float x) { return factor * x; }
float (*chosen)(float) = scale;
__attribute__((constructor)) static void start(void) { factor = 2; }
void kernel(const float* x, float* y, int n, const void* group) { y[0] = chosen(x[0]), y[1] = scale(x[1]); }
"""


def build(program, *arguments, compiler="gcc"):
    subprocess.run([compiler, "-g", "-O1", "-pthread", "-iquote", EXECUTOR, *arguments, "-o", program], check=True)
    return program


def write_seeds(folder):
    """Fills a folder for each fuzz target."""
    for target in FUZZ_TARGETS:
        (folder / target).mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-c", "-fPIC", "-ffreestanding", "-fno-stack-protector", "-xc", "-", "-o", folder / "kernel.o"]
    subprocess.run(command, input=_EXTERN_KERNEL, text=True, check=True)
    with mock.patch.object(module, "encode_program", wraps=encode_program) as encode:
        for text in _MODELS:
            model = parse(text, one=np.float32(1))
            model.opset_import.add(domain="com.iree", version=1)
            our_session(model, cache=0, extern_kernel_path=folder)
    assert encode.call_count == len(_MODELS)
    for number, call in enumerate(encode.call_args_list):
        steps, kernels, libraries, *rest = call.args
        (folder / "steps" / str(number)).write_bytes(encode_program(steps, kernels, [bytes(len(kernels))], *rest))
        (folder / "elf" / str(number)).write_bytes(libraries[0])
    (folder / "archive" / "0").write_bytes(_small_archive())


def _small_archive():
    """A real one, without the parts that the loader passes over."""
    model = parse("g (float[N, 40] x) => (float[N, 40] y) { y = MatMul(x, w) }", w=np.ones((40, 40), "f4"))
    content, buffers = embedded_archive(compile_to_bytes(model))
    [[programs]] = content["code"]["programs"].values()
    programs["variants"] = [{key: each[key] for key in ("module", "sources")} for each in programs["variants"]]
    code = {key: content["code"][key] for key in ("version", "targets")} | {"programs": {'é"\n😀\udcff': [programs]}}
    small = Archive({"code": code, "signature": content["signature"]}, [bytes(each[:32]) for each in buffers])
    return b"".join(pack(small))
