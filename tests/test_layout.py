import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import ortkiln


def test_no_modules_import_each_other_in_a_circle():
    """An import inside a function counts. One that only the type checker sees does not."""
    graph = grimp.build_graph("ortkiln", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}

    assert set(TopologicalSorter(imports).static_order()) == graph.modules  # Its CycleError names the circle.


def test_a_class_name_has_one_meaning():
    files = Path(ortkiln.__file__).parent.rglob("*.py")
    names = Counter(name for file in files for name in re.findall(r"^class (\w+)", file.read_text("utf-8"), re.M))

    assert [name for name, count in names.items() if count > 1] == []
