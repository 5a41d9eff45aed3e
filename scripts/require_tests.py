"""`require_tests.py REPORT FOLDER...` fails unless pytest's JUnit report has tests in each folder, and none skipped."""

import sys
from pathlib import Path
from xml.etree import ElementTree


def find_problems(report: Path, folder: str) -> list[str]:
    prefix = f"{'.'.join(Path(folder).parts)}."
    # A module that is skipped whole has its path in the name alone.
    cases = {
        ".".join(filter(None, [case.get("classname"), case.get("name")])): case.find("skipped")
        for case in ElementTree.parse(report).iter("testcase")
    }
    skips = {name: skip for name, skip in cases.items() if name.startswith(prefix)}
    if not skips:
        return [f"no test in {folder} ran"]
    return [
        f"{name} was skipped: {skip.text or skip.get('message')}"
        for name, skip in skips.items()
        if skip is not None and skip.get("type") != "pytest.xfail"
    ]


if __name__ == "__main__":
    report, *folders = sys.argv[1:]
    sys.exit("\n".join(problem for folder in folders for problem in find_problems(Path(report), folder)) or None)
