"""Judges the inner loops of Arm's microkernels by their instructions, and by llvm-mca's models of Neoverse cores."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from arm_emulator import ArmSession
from helpers import parse

FLOATS = parse("g (float[M, 384] a) => (float[] y) { y = MatMul(a, w) }", w=np.eye(384, dtype="f4"))
BYTES = parse("g (uint8[M, 384] a) => (int32[] y) { y = MatMulInteger(a, w) }", w=np.eye(384, dtype="i1"))
NIBBLES = parse(
    """g (float[M, 384] a) => (float[] y) {
        y = com.microsoft.MatMulNBits<K=384, N=384, bits=4, accuracy_level=4, block_size=32>(a, w, scales)
    }""",
    w=np.ones((384, 12, 16), np.uint8),
    scales=np.full((384, 12), 0.1, np.float32),
)
# The model, the target, and the instruction with the number of its products.
LOOPS = {
    "float32": (FLOATS, "aarch64", "fmla", 4),
    "int8, NEON": (BYTES, "aarch64", "smull", 8),
    "int8, sdot": (BYTES, "aarch64-dot", "sdot", 16),
    "int8, i8mm": (BYTES, "aarch64-i8mm", "usmmla", 32),
    "bf16": (FLOATS, "aarch64-bf16", "bfmmla", 16),
    "int4, sdot": (NIBBLES, "aarch64-dot", "sdot", 16),
    "int4, i8mm": (NIBBLES, "aarch64-i8mm", "usmmla", 32),
}
ITERATIONS = 200


def count_cycles(tool, core, loop):
    text = "\n".join(["start:", *(re.sub(r"[0-9a-f]+ <.*", "start", line) for line in loop)])
    command = [tool, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = subprocess.check_output(command, input=text, text=True)
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / ITERATIONS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca-19", help="the program; LLVM 14 has no model of these cores")
    tool = parser.parse_args().mca
    for name, (model, target, instruction, products) in LOOPS.items():
        session = ArmSession(None, model, target, precision="bf16" if name == "bf16" else "exact")
        with tempfile.TemporaryDirectory() as folder:
            loop = session.densest_loop(instruction, Path(folder))
        count = sum(line.startswith(instruction) for line in loop)
        spills = sum(bool(re.search(r"\[(sp|x29)\b", line)) for line in loop)
        cores = ["neoverse-v2"] if "mmla" in instruction else ["neoverse-n1", "neoverse-v2"]
        rates = ", ".join(f"{count * products / count_cycles(tool, core, loop):.1f} on {core}" for core in cores)
        print(f"{name}: {count} {instruction} of {len(loop)}; {spills} on the stack; products per cycle: {rates}")


if __name__ == "__main__":
    main()
