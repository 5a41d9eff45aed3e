"""Records what stored code relies on, and with --model writes the compiled model that every release must open.

Once released, that model is never written again.
"""

import argparse
import inspect
import json
import re
from pathlib import Path

import numpy as np

from compiled_models import compile_to_bytes, embedded_archive, only_variant
from helpers import parse
from ortkiln.backends.iree import convention
from ortkiln.graph import dims, ops
from ortkiln.native import shim
from ortkiln.targets import TARGETS

MODEL = Path(__file__).parent / "fixtures" / "compiled.onnx"
FORMAT = Path(__file__).parents[1] / "native" / "executor" / "format.h"
CONVENTION = MODEL.with_name("convention.json")

# It has each kind of attribute that a graph can store, an absent input, a check of data, a weight that is worked out
# at load, and outputs whose shapes are known before a run and only after it.
SOURCE = parse(
    """g (float[N, 9] x, int64[K] rows, bool whole) => (float[K, 8] y, int64[?] z) {
        [pick] picked = Gather<axis = 0>(x, rows)
        t = Transpose<perm = [1, 0]>(w)
        product = Einsum<equation = "ij,jk->ik">(picked, t)
        leaky = LeakyRelu<alpha = 0.25>(product)
        y = Clip(leaky, , top)
        z = If(whole) <
            then_branch = a () => (int64[?] same) { same = Identity(rows) },
            else_branch = b () => (int64[?] sevens) { sevens = ConstantOfShape<value = int64[1] {7}>(one) }>
    }""",
    w=np.arange(72, dtype=np.float32).reshape(8, 9) % 7 - 3,
    top=np.float32(9),
    one=[1],
)


def compile_source():
    return compile_to_bytes(SOURCE, target_cpu="x86-64")


def describe_convention(compiled):
    """Facts that cannot change under stored code. There may come to be more of them."""
    content, _ = embedded_archive(compiled)
    code = content["code"]
    variant = only_variant(content)
    guard, [weight, *_] = variant["guard"], variant["weights"]["steps"]
    facts = {
        "version": code["version"],
        "fields of a variant": sorted(variant),
        "fields of a guard": sorted(guard),
        "lengths of a step, an atom and a failure": [len(weight), len(code["atoms"][0]), len(guard["failures"][0])],
        "layout": {name: sorted({len(row) for row in table.values()}) for name, table in variant["layout"].items()},
        "arguments of a host program": list(inspect.signature(convention.arrange_arguments).parameters),
    }
    facts |= {f"constant {name}": repr(value) for name, value in vars(convention).items() if name.isupper()}
    facts |= {f"executor {name}": getattr(shim, name) for name in re.findall(r"(?m)^  (KILN_\w+)", FORMAT.read_text())}
    facts |= {f"size {kind}": text for kind, text in dims._PYTHON.items()}
    structured = [op for op in ops.BY_NAME.values() if op.meaning and not op.is_elementwise]
    facts |= {f"operator {op}": list(inspect.signature(op.meaning).parameters) for op in structured}
    return facts | {f"target {target.name}": f"{target.cpu} {target.features}".strip() for target in TARGETS}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="store_true")
    writes_model, compiled = parser.parse_args().model, compile_source()
    lines = (f"  {json.dumps(name)}: {json.dumps(fact)}" for name, fact in describe_convention(compiled).items())
    CONVENTION.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if writes_model:
        MODEL.write_bytes(compiled)
