"""What only Arm's tests do. The name keeps this file out of ordinary runs."""

import re

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from arm import worker
from arm.sessions import (
    PROCESSORS,
    compile_for,
    has_compiled_form,
    load_on,
    machine_for,
    ordinary_session,
    reference_session,
)
from helpers import assert_same, normal, parse
from node_suite import load_cases, read_list
from ortkiln.backends.cpu import module
from ortkiln.targets import find_target

SAMPLE = 400
CASES = load_cases(jobs=1)
WHOLE = sorted(name for name in read_list().intersection(CASES) if has_compiled_form(CASES[name].model))


@pytest.fixture
def shared_code(monkeypatch):
    """Kernels that name none of a target's own instructions are compiled once, as for plain NEON."""
    compiled, compile_libraries = {}, module.compile_libraries

    def compile_once(text, objects, options):
        if "llvm.aarch64.neon" not in text:
            text = re.sub('cpu_features = "[^"]*"', f'cpu_features = "{find_target("aarch64").features}"', text)
        if text not in compiled:
            compiled[text] = compile_libraries(text, objects, options)
        return compiled[text]

    monkeypatch.setattr(module, "compile_libraries", compile_once)


@pytest.mark.parametrize("name", [WHOLE[at * len(WHOLE) // SAMPLE] for at in range(SAMPLE)])
@pytest.mark.usefixtures("shared_code")
def test_node_case(name):
    case = CASES[name].with_initializers()
    compiled, plan = compile_for(PROCESSORS, case.model, optimize=True)

    for target in PROCESSORS:
        case.compare(case.run(load_on(target, compiled, plan)), case.expected)


def test_each_processor_finds_its_own_target():
    names = ["aarch64", "aarch64-dot", "aarch64-bf16"]

    assert [machine_for(name).call(worker.best_target) for name in names] == names


def test_an_ordinary_session_compiles_there(rng):
    model = parse("g (float[N, 40] x) => (float[N, 9] y) { p = MatMul(x, w)  y = Softmax(p) }", w=normal(rng, 40, 9))
    ours, reference = ordinary_session("aarch64-dot", model, target_cpu="host"), reference_session("aarch64-dot", model)

    for rows in (0, 1, 700):
        feed = {"x": normal(rng, rows, 40)}
        assert_same(ours.run(None, feed), reference.run(None, feed))
    assert ours.plan.fusions == {"Dense": 1, "Softmax": 1}


@pytest.mark.parametrize(
    ("file", "target", "precision", "tolerance"),
    [
        ("model.onnx", "aarch64", "exact", 1e-5),
        ("model.onnx", "aarch64-bf16", "bf16", 4e-2),
        *(("model_quantized.onnx", name, "exact", 2e-2) for name in ("aarch64", "aarch64-dot", "aarch64-i8mm")),
    ],
)
def test_minilm(file, target, precision, tolerance):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    tokens = np.array([[101, 2023, 2003, 1037, 2460, 6251, 1012, 102, 0]])
    feed = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": 0 * tokens}

    [ours] = load_on(target, *compile_for([target], path, optimize=True, precision=precision)).run(None, feed)

    [theirs] = reference_session(target, path, optimize=True).run(None, feed)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    print(f"{file} on {target}: the error is {error:.1e}")
    assert error < tolerance
