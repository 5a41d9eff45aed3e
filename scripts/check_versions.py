"""Runs the core tests on the oldest and the newest ONNX Runtime and Python. Run it with `./dev_me.py versions`."""

import argparse
import itertools
import sys

from side_environment import SideEnvironment

PYTHONS = ("3.11", "3.13")
ORT_RELEASES = ("1.24", "newest")
# What depends on ONNX Runtime's or Python's version, and one path through each stage of the compiler.
CORE_TESTS = (
    "tests/provider",
    "tests/auto/test_takeover.py",
    "tests/backends/cpu/test_executor.py",
    "tests/store/test_compiled_models.py",
    "tests/store/test_fixture.py",
    "tests/native",
    "tests/packaging/test_drop_in.py",
)


def passes(python: str, ort: str, pytest_arguments: list[str]) -> bool:
    print(f"Python {python}, ONNX Runtime {ort}", flush=True)
    environment = SideEnvironment(f"python-{python}-ort-{ort}", python)
    environment.install("onnxruntime" if ort == "newest" else f"onnxruntime=={ort}.*")
    return environment.test(CORE_TESTS, pytest_arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.", allow_abbrev=False)
    parser.add_argument("--python", action="append", metavar="X.Y", help=f"default: {' and '.join(PYTHONS)}")
    parser.add_argument("--ort", action="append", metavar="X.Y", help=f"default: {' and '.join(ORT_RELEASES)}")
    arguments, pytest_arguments = parser.parse_known_args()
    pairs = itertools.product(arguments.python or PYTHONS, arguments.ort or ORT_RELEASES)
    failed = [f"Python {python} with ORT {ort}" for python, ort in pairs if not passes(python, ort, pytest_arguments)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
