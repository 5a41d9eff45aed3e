"""Runs programs that use other libraries, with and without `ortkiln exec`, and compares their results and speed.

Run it with a Python that has ortkiln and those libraries. docs/guides/libraries.md says how to install them.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from library_programs import PROGRAMS

from ortkiln import ModelReport, Report

_ROUNDS = 9
_TOLERANCE = 1e-3  # These libraries give scores, samples and unit vectors.


def agree(ours, theirs):
    if isinstance(theirs, dict):
        return agree(list(ours.items()), list(theirs.items()))
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return bool(np.isclose(ours, theirs, _TOLERANCE, _TOLERANCE)) if isinstance(theirs, float) else ours == theirs


def ask(process):
    time.sleep(0.1)  # lets the other program's spinning workers go to sleep
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def race(plain, ours):
    """The seconds of each, in alternating rounds."""
    return [(ask(plain), ask(ours)) for _ in range(_ROUNDS)]


def describe(rounds):
    before, after = (statistics.median(side) * 1e3 for side in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles([plain / ours for plain, ours in rounds])
    return f"{before:.1f} ms without ortkiln, {after:.1f} ms with it: {middle:.2f}x (quartiles {low:.2f}, {high:.2f})"


def check(name, folder, is_timed):
    program = [sys.executable, str(Path(__file__).with_name("library_programs.py")), name]
    report = Path(folder, "report.json")
    command = [sys.executable, "-m", "ortkiln", "exec", "--wait", "--report", str(report), "--", *program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(program, **pipes) as plain:
        expected = json.loads(plain.stdout.readline())
        with subprocess.Popen(command, **pipes) as ours:
            is_same = agree(json.loads(ours.stdout.readline()), expected)
            print(f"{name}: {'the same results' if is_same else 'OTHER RESULTS'}")
            if is_timed:
                print(describe(race(plain, ours)))
    rows = Report(ModelReport(**row) for row in json.loads(report.read_text()))
    print(rows, end="\n\n", flush=True)
    # Which engine is faster depends on the machine. That each model agreed and was timed does not.
    return is_same and ours.returncode == 0 and bool(rows) and all(row.speedup for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PROGRAMS)}; by default all")
    parser.add_argument("--no-timing", action="store_true", help="only compare the results")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(PROGRAMS):
        parser.error(f"unknown library {unknown.pop()!r}")
    with tempfile.TemporaryDirectory() as folder:
        passed = [check(name, folder, not flags.no_timing) for name in flags.names or PROGRAMS]
    print(f"{sum(passed)} passed, {len(passed) - sum(passed)} failed")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
