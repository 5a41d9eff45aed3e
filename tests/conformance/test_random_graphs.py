from graph_recipes import generate


def test_random_graphs_match_the_cpu_provider(run_script, back_end_flags):
    summary = run_script("tests/random_graphs.py", "--count", 30, "--jobs", 2, *back_end_flags)

    assert summary.startswith("30 graphs: 30 whole")


def test_a_seed_determines_the_graph():
    assert generate(7)[0] == generate(7)[0] != generate(8)[0]
