from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """An import inside a function counts. One that only the type checker sees does not."""
    graph = grimp.build_graph("ortkiln", exclude_type_checking_imports=True, cache_dir=None)
    graph.squash_module("ortkiln.backends.iree")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # Its CycleError names the circle.
