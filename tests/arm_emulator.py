"""Compiles a model for Arm on this machine, and runs its program under QEMU."""

import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import onnx

from executor_harness import EXECUTOR, HARNESSES, RUNNING
from helpers import our_session
from ortkiln.backends.cpu import module
from ortkiln.backends.cpu.backend import CpuProgram
from ortkiln.backends.cpu.weights import load_weights
from ortkiln.targets import Target
from ortkiln.variants import variant
from processes import run

QEMU, COMPILER, DISASSEMBLER = "qemu-aarch64-static", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-objdump"
IS_INSTALLED = all(map(shutil.which, (QEMU, COMPILER, DISASSEMBLER)))
# The oldest that QEMU has for each, so that an instruction which a target does not ask for is an error.
_PROCESSORS = {"aarch64": "cortex-a53", "aarch64-dot": "neoverse-n1"}


def build_driver(folder):
    sources = [HARNESSES / "run_program.c", EXECUTOR / "elf.c", *RUNNING]
    run(COMPILER, "-static", f"-I{EXECUTOR}", "-o", folder / "run_program", *sources)
    return folder / "run_program"


def _number(value):
    return np.int64(value).tobytes()


def _block(data):
    return _number(len(data)) + data


class ArmSession:
    """For a model that becomes one partition."""

    def __init__(self, driver, model, target, **options):
        with (
            mock.patch.object(Target, "runs_here", True),
            mock.patch.object(CpuProgram, "load", autospec=True, return_value=None) as load,
            mock.patch.object(variant, "draft_guard", wraps=variant.draft_guard) as guard,
            mock.patch.object(module, "encode_program", wraps=module.encode_program) as encode,
        ):
            our_session(model, target_cpu=target, cache=0, **options)
        stored, self._source = load.call_args.args[0].stored, guard.call_args.args[0]
        weights = [_block(array.tobytes()) for array in load_weights(stored.weights, {})]
        self._program = b"".join([_block(stored.module), _number(len(weights)), *weights])
        self._libraries, self._command = (
            encode.call_args.args[2],
            [QEMU, "-cpu", _PROCESSORS.get(target, "max"), driver],
        )
        self._types = {
            output.name: onnx.helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
            for output in model.graph.output
        }

    def run(self, feeds):
        arrays, names = [np.asarray(feeds[name]) for name in self._source.inputs], self._source.outputs
        inputs = [_block(np.int64(array.shape).tobytes()) + _block(array.tobytes()) for array in arrays]
        sizes = [_number(self._types[name].itemsize) for name in names]
        request = b"".join([self._program, _number(len(inputs)), *inputs, _number(len(sizes)), *sizes])
        rest, blocks = subprocess.run(self._command, input=request, stdout=subprocess.PIPE, check=True).stdout, []
        while rest:
            end = 8 + int.from_bytes(rest[:8], "little")
            blocks.append(rest[8:end])
            rest = rest[end:]
        outputs = {
            name: np.frombuffer(data, self._types[name]).reshape(np.frombuffer(shape, np.int64))
            for name, shape, data in zip(names, blocks[::2], blocks[1::2], strict=True)
        }
        return [outputs[name] for name in self._types]

    def densest_loop(self, instruction, folder):
        """The instructions of the innermost loop that has the most of this one."""
        loops = []
        for library in self._libraries:
            (folder / "kernels.so").write_bytes(library)
            listing = run(DISASSEMBLER, "--disassemble", "--no-show-raw-insn", folder / "kernels.so").stdout
            body = []
            for address, text in re.findall(r"^ *([0-9a-f]+):\t(.*)$", listing, re.MULTILINE):
                body.append((int(address, 16), text))
                if jump := re.match(r"(b|b\.\w+|[ct]bn?z)\t(?:.*, )?([0-9a-f]+) <", text):
                    if body[0][0] <= (start := int(jump[2], 16)) <= body[-1][0]:
                        loops.append([text for at, text in body if at >= start])
                    body = []
        return max(loops, key=lambda loop: sum(text.startswith(instruction) for text in loop))
