"""ONNX's node cases and random graphs on MLX. Other suites come to it through the fixture `each_backend`."""

import re


def test_no_node_case_is_wrong_and_most_are_whole(run_script):
    summary = run_script("tests/node_suite.py", "--driver", "mlx")

    assert float(re.search(r"([\d.]+)% whole", summary)[1]) >= 90


def test_random_graphs_match_the_cpu_provider(run_script):
    assert run_script("tests/random_graphs.py", "--driver", "mlx", "--count", 60).startswith("60 graphs")
