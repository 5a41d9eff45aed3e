"""Fuzzes the library's readers of step lists, ELF and archives in turn, under AddressSanitizer and UBSan.

It needs clang with libFuzzer: on Debian 12, the packages clang and libclang-rt-14-dev.
"""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from executor_harness import FUZZ_TARGETS, MEMORY_SANITIZERS, build, write_seeds  # noqa: E402

FOLDER = ROOT / "build" / "fuzz"  # keeps each target's corpus and log, and any input that fails
ROUND_SECONDS = 60  # libFuzzer can only count time on the wall


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fuzz(target: str, seconds: float) -> None:
    flags = ("-O2", "-fsanitize=fuzzer", *MEMORY_SANITIZERS)
    program = build(FOLDER / f"fuzz_{target}", *flags, *FUZZ_TARGETS[target], compiler="clang")
    log, start, executions = FOLDER / f"{target}.log", cpu_seconds(), 0
    while (left := seconds - (cpu_seconds() - start)) > 0:
        options = [f"-max_total_time={min(int(left) + 1, ROUND_SECONDS)}", "-timeout=30", "-print_final_stats=1"]
        with log.open("w") as stream:
            failed = subprocess.run([program, *options, target], cwd=FOLDER, stderr=stream).returncode
        if failed:
            sys.exit(f"{target}: found a fault; see {log}")
        executions += int(log.read_text().partition("number_of_executed_units:")[2].split()[0])
        print(f"{target}: {executions:,} executions in {(cpu_seconds() - start) / 60:.1f} CPU minutes", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time for each target (default: 10)")
    parser.add_argument("--target", choices=FUZZ_TARGETS, help="only this one")
    arguments = parser.parse_args()
    write_seeds(FOLDER)
    for target in [arguments.target] if arguments.target else FUZZ_TARGETS:
        fuzz(target, 60 * arguments.minutes)


if __name__ == "__main__":
    main()
