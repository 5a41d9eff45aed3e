"""ONNX's node suite. `python tests/node_suite.py --jobs N` runs all of it compiled."""

import os
import time

import numpy as np
import pytest

import node_suite
from helpers import parse
from ortkiln.backends.gpu.discovery import list_gpus
from workers import isolated_map


def test_no_case_is_wrong_and_the_listed_ones_stay_whole(run_script):
    run_script("tests/node_suite.py", "--interpret", "--jobs", 2)


def test_a_spread_of_the_listed_cases_is_whole_when_compiled(run_script, back_end_flags):
    summary = run_script("tests/node_suite.py", "--spread", 250, "--jobs", 2, *back_end_flags)

    assert summary.startswith("250 cases: 250 whole")


@pytest.mark.skipif(not list_gpus("vulkan"), reason="there is no Vulkan device")
def test_a_spread_of_the_listed_cases_is_whole_on_vulkan(run_script):
    summary = run_script("tests/node_suite.py", "--driver", "vulkan", "--spread", 30, "--jobs", 2)

    assert summary.startswith("30 cases: 30 whole")


def test_the_list_reads_back_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr(node_suite, "WHOLE_LIST", tmp_path / "list.txt")
    names = {"abs", "add", "add_bcast", *(f"cast_{number}_to_FLOAT" for number in range(40))}

    node_suite.write_list(names)

    assert node_suite.read_list() == names


@pytest.mark.parametrize(
    ("expected", "outcome"),
    [(np.int32([-1, -2]), "whole"), (np.int32([-1, 2]), "wrong"), (np.int64([-1, -2]), "wrong")],
)
def test_a_case_is_judged_by_values_and_type(expected, outcome):
    model = parse("g (int32[2] x) => (int32[2] y) { y = Neg(x) }").SerializeToString()

    assert node_suite.judge(node_suite.Case(model, {"x": np.int32([1, 2])}, [expected], 0, 0))[0] == outcome


def test_a_crash_or_a_hang_costs_only_its_own_trial():
    trials = {"exit": lambda: os._exit(3), "hang": lambda: time.sleep(60), "fine": lambda: "done"}

    results = dict(isolated_map(lambda name: trials[name](), trials, jobs=1, crashed=str, seconds=1))

    assert results == {"exit": "the process ended with status 3", "hang": "no answer after 1 s", "fine": "done"}
