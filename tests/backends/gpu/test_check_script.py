import json
import sys

import numpy as np
import onnx
import pytest

import ortkiln
from helpers import parse
from ortkiln.backends.gpu.discovery import list_gpus
from processes import ROOT, run

WITHOUT_COMPILER = """
import runpy, sys
sys.modules["iree.compiler"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")
def test_the_script_tells_right_from_wrong_and_unusable(tmp_path):
    source, right, wrong = (tmp_path / f"{name}.onnx" for name in ("source", "right", "wrong"))
    for output, factor in ((wrong, 3), (right, 2)):
        onnx.save(parse("g (float[N, 4] x) => (float[N, 4] y) { y = Mul(x, w) }", w=np.full(4, factor, "f4")), source)
        ortkiln.compile(source, output, "iree-vulkan")
    arguments = source, right, wrong, source, "--dim", "N=3", "--rounds", "1", "--json"

    result = run(sys.executable, "-c", WITHOUT_COMPILER, ROOT / "scripts/check_gpu.py", *arguments, status=1)

    reference, *_, good, bad, unusable = json.loads(result.stdout)
    assert (reference["engine"], good["error"], good["problem"]) == ("CPU provider", 0, None)
    assert good["milliseconds"] > 0
    assert bad["error"] == pytest.approx(0.5) and "output 'y'" in bad["problem"]
    assert "is not a compiled model" in unusable["problem"]
