"""The suites that hold for any back end, on MLX."""

# ruff: noqa: F403
import re

from conformance.conftest import run_script  # noqa: F401
from conformance.test_hard_shapes import *
from conformance.test_reported_faults import *
from operators.test_attention import *
from operators.test_casts import *
from operators.test_control_flow import *
from operators.test_convolution import *
from operators.test_elementwise import *
from operators.test_indexing import *
from operators.test_microsoft_attention import *
from operators.test_quantized_products import *
from planner.test_edge_cases import *

del test_a_condition_that_is_passed_through_costs_no_wait  # noqa: F821 (it watches the CPU back end)


def test_no_node_case_is_wrong_and_most_are_whole(run_script):  # noqa: F811
    summary = run_script("tests/node_suite.py", "--driver", "mlx")

    assert float(re.search(r"([\d.]+)% whole", summary)[1]) >= 90


def test_random_graphs_match_the_cpu_provider(run_script):  # noqa: F811
    assert run_script("tests/random_graphs.py", "--driver", "mlx", "--count", 60).startswith("60 graphs")
