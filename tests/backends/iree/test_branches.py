"""IREE's virtual machine can overwrite an i64 block argument while it passes an i32 one, so no block may take both.

Its compiler makes such blocks when it merges the ends of branches that are alike, as those of Silero VAD are.
"""

import re

import numpy as np
import pytest

from compiled_models import load
from helpers import assert_same, cpu_session, normal, parse
from ortkiln.backends.iree import compiler


def test_branches_that_are_alike_keep_their_own_blocks(rng, monkeypatch, request, iree_runtime):
    if request.config.getoption("--interpret"):
        pytest.skip("nothing is compiled")
    model = parse(
        """g (bool c, float[N, 16] x, float[M, 16] s) => (float[?, 4] y, float[?, 16] z) {
            y, z = If(c) <
                then_branch = t () => (float[?, 4] a, float[?, 16] b) { p = Add(x, s)  a = MatMul(p, v)  b = Tanh(p) },
                else_branch = e () => (float[?, 4] d, float[?, 16] f) { q = Add(x, s)  d = MatMul(q, w)  f = Exp(q) }>
        }""",
        v=normal(rng, 16, 4),
        w=normal(rng, 16, 4),
    )
    listings, run_compiler = [], compiler.run_compiler

    def also_list(text, flags, options):
        listings.append(run_compiler(text, [*flags, "--iree-vm-bytecode-module-output-format=mlir-text"], options))
        return run_compiler(text, flags, options)

    monkeypatch.setattr(compiler, "run_compiler", also_list)
    session = load(model, cache=0)

    for c in (True, False):
        feed = {"c": np.array(c), "x": normal(rng, 3, 16), "s": normal(rng, 3, 16)}
        assert_same(session.run(None, feed), cpu_session(model).run(None, feed))
    [main] = re.findall(r"(?s)vm\.func (?:private )?@main\(.*?vm\.export", listings[0].decode())
    blocks = re.findall(r"\^bb\d+\((.*)\):", main)
    assert blocks
    assert not [arguments for arguments in blocks if ": i32" in arguments and ": i64" in arguments]
