import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from benchmarks.openvino_peer import OpenVino, Unavailable
from benchmarks.results import OPENVINO, ORT, OURS, Results
from benchmarks.tables import fill_page, sections
from benchmarks.workloads import WORKLOADS, Growth, Workload

from benchmarks import run
from helpers import normal, parse
from ortkiln.engines import timing


def speed_row(ort, ours, **missing):
    errors = {ORT: 0.0, OURS: 1e-6}
    return {"seconds": {ORT: ort, OURS: ours}, "errors": errors, "missing": missing, "wrong": [], "share": 1}


def test_a_mean_takes_each_ratio_within_a_round_and_says_what_it_lacks():
    speed = {
        "minilm": {"1x128": speed_row([2, 20, 6], [1, 10, 1]), "1x16": speed_row([1], [100])},
        "piper": {"100-phonemes": speed_row([8], [1], **{OPENVINO: "it cannot load the model"})},
    }

    tables = sections({"speed": speed})

    assert "piper | **4.00** (lowest 2.00; only 2 of 5) | - |" in tables["means"]
    assert "OpenVINO on piper: it cannot load the model" in tables["float32"]


def test_the_page_has_a_place_for_every_table_and_refills_alike():
    results = Results("a machine", {"": {"speed": {"minilm": {"1x128": speed_row([2], [1])}}}})

    page = fill_page(run.PAGE.read_text(), results)

    assert all(f"<!-- {name} -->" in page for name in sections({}))
    assert fill_page(page, results) == page


def test_openvino_is_not_imported_beside_its_telemetry(monkeypatch, tmp_path):
    (tmp_path / "openvino_telemetry.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "openvino", None)  # importing it would raise

    with pytest.raises(Unavailable, match="openvino-telemetry is installed"):
        OpenVino(tmp_path / "model.onnx", 1, "f32")


def test_a_partial_run_replaces_only_its_own_rows(monkeypatch, tmp_path, rng):
    pytest.importorskip("matplotlib")
    model, page, stored = tmp_path / "model.onnx", tmp_path / "page.md", tmp_path / "results.json"
    onnx.save(parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=normal(rng, 8, 8)), model)

    def feeds(rows=3):
        return {"x": np.ones((rows, 8), np.float32)}

    tiny = Workload(SimpleNamespace(path=lambda: model), {"3x8": feeds}, growth={"rows": Growth(feeds, 3)})
    monkeypatch.setitem(WORKLOADS, "tiny", tiny)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr("benchmarks.startup._REPEATS", 1)
    monkeypatch.chdir(run.PAGE.parents[1])
    page.write_text(run.PAGE.read_text())
    monkeypatch.setattr(run, "PAGE", page)
    monkeypatch.setattr(run, "RESULTS", stored)
    Results(run.describe_machine(1), {"": {"speed": {"piper": {"old": speed_row([3], [1])}}}}).write(stored)

    run.main(["tiny", "--threads", "1", "--rounds", "1", "--no-openvino", "--write"])

    text = page.read_text()
    assert (text.count("| piper old |"), text.count("| tiny 3x8 |"), text.count("| tiny rows 3 to 30 |")) == (1, 2, 1)
    assert "tiny 3x8" in page.with_suffix(".svg").read_text()
    with pytest.raises(SystemExit, match="another set-up"):
        run.main(["tiny", "--threads", "2", "--write"])
