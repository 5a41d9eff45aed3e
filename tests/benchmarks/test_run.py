import json
import os
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from benchmarks.peers import OpenVino, Peers, Unavailable, time_llama_cpp
from benchmarks.results import EARLIER, OPENVINO, ORT, OURS, Results
from benchmarks.tables import fill_page, sections
from benchmarks.workloads import BROAD, WORKLOADS, Growth, Workload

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

    assert f"| ORT | 2 of {len(BROAD)} | **4.00** | 2.00 (minilm) | 0 |" in tables["headline"]
    assert "**2.00** (lowest 2.00; only 1 of 5) | - |" in tables["families"]
    assert [line.split(" | ")[0] for line in tables["slower"].splitlines()[2:]] == ["| minilm 1x16"]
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


def test_llama_cpp_is_timed_by_the_token_when_it_generates(tmp_path):
    program = tmp_path / "llama-bench"
    program.write_text(f"#!/bin/sh\necho '{json.dumps([{'n_gen': 4, 'samples_ns': [8e6, 4e6, 9e9]}])}'")
    program.chmod(0o755)

    assert time_llama_cpp(Peers(llama_bench=program, gguf=tmp_path), 1, []) == 2e-3


@pytest.fixture
def tiny(monkeypatch, tmp_path, rng):
    """Adds the workload `tiny`, and gives the arguments for a quick run."""
    model = tmp_path / "model.onnx"
    onnx.save(parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=normal(rng, 8, 8)), model)

    def feeds(rows=3):
        return {"x": np.ones((rows, 8), np.float32)}

    workload = Workload(SimpleNamespace(path=lambda: model), {"3x8": feeds}, growth={"rows": Growth(feeds, 3)})
    monkeypatch.setitem(WORKLOADS, "tiny", workload)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr("benchmarks.startup._REPEATS", 1)
    return ["tiny", "--threads", "1", "--rounds", "1", "--no-openvino"]


def test_a_partial_run_replaces_only_its_own_rows(monkeypatch, tmp_path, tiny):
    pytest.importorskip("matplotlib")
    page, readme, stored = tmp_path / "page.md", tmp_path / "README.md", tmp_path / "results.json"
    page.write_text(run.PAGE.read_text())
    readme.write_text("<!-- headline -->\n<!-- end -->")
    for name, path in [("PAGE", page), ("README", readme), ("RESULTS", stored)]:
        monkeypatch.setattr(run, name, path)
    Results(run.describe_machine(1), {"": {"speed": {"piper": {"100-phonemes": speed_row([3], [1])}}}}).write(stored)

    run.main([*tiny, "--parts", "startup", "growth", "speed", "cores", "--write"])

    rows = ["| piper 100-phonemes | 3000.00 |", "| tiny 3x8 |", "| tiny rows 3 to 30 |", "| 100.0% | Dense 100% |"]
    assert all(row in page.read_text() for row in rows)
    assert "3.00 (piper)" in readme.read_text()
    assert "piper" in page.with_suffix(".svg").read_text()
    with pytest.raises(SystemExit, match="another set-up"):
        run.main(["tiny", "--threads", "2", "--write"])


def test_a_crash_hides_no_other_model_and_only_it_is_tried_again(monkeypatch, tmp_path, tiny):
    stored, works = tmp_path / "results.json", WORKLOADS["tiny"]
    arguments = ["crashing", *tiny, "--results", str(stored), "--resume"]
    monkeypatch.setitem(WORKLOADS, "crashing", Workload(SimpleNamespace(path=lambda: os._exit(9)), works.cases))

    with pytest.raises(SystemExit, match=r"^error: crashing, speed: .*terminated"):
        run.main(arguments)
    first = Results.read(stored)
    monkeypatch.setitem(WORKLOADS, "crashing", works)
    run.main(arguments)

    second = Results.read(stored)
    assert first.get("", "speed", "tiny") == second.get("", "speed", "tiny") != {}
    assert second.get("", "speed", "crashing") and not second.failures


def test_another_environment_is_timed_and_its_outputs_are_checked(tmp_path, tiny):
    run.main([*tiny, "--against", sys.executable, "--results", str(tmp_path / "results.json")])

    row = Results.read(tmp_path / "results.json").get("", "speed", "tiny")["3x8"]
    assert row["seconds"][EARLIER][0] > 0
    assert (row["errors"][EARLIER], row["change"], row["wrong"]) == (row["errors"][OURS], 0, [])
