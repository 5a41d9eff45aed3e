#!/usr/bin/env python3
"""Writes native/ort_abi.h: where the functions that ortkiln uses sit in ONNX Runtime's tables.

Run it with the `onnxruntime_c_api.h` of release 1.25 or later (conda-forge's `onnxruntime-cpp` has it) whenever the
code starts to use another slot. Releases only append to the tables. Of the slots that the oldest supported release
lacks, the code uses only the profiler's, and only when ONNX Runtime has asked for a profiler.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pycparser import CParser, c_ast

ROOT = Path(__file__).resolve().parent.parent
OLDEST_API_VERSION = 24
TABLES = (
    *("OrtApiBase", "OrtApi", "OrtEpApi", "OrtModelEditorApi", "OrtEpFactory", "OrtEp", "OrtNodeComputeInfo"),
    *("OrtAllocator", "OrtDataTransferImpl", "OrtNodeFusionOptions", "OrtCustomOp", "OrtEpProfilerImpl"),
)
ENUMS = (
    *(
        "OrtErrorCode",
        "OrtLoggingLevel",
        "OrtOpAttrType",
        "OrtHardwareDeviceType",
        "OrtEpDataLayout",
        "ONNXType",
        "OrtCompiledModelCompatibility",
    ),
    *("OrtAllocatorType", "OrtDeviceMemoryType", "OrtMemoryInfoDeviceType", "OrtMemType"),
    *("ONNXTensorElementDataType", "OrtCustomOpInputOutputCharacteristic"),
    *("GraphOptimizationLevel", "OrtProfilingEventCategory"),
)
CONSTANT_PREFIXES = ("ORT_", "Ort", "ONNX_", "INPUT_OUTPUT_")
SCALARS = ("bool", "size_t", *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)))
C_HEADERS = ("stdbool.h", "stdint.h", "stdlib.h", "string.h")


def preprocess(header: Path) -> str:
    # pycparser cannot read the C library's headers, so empty files stand in for them.
    with tempfile.TemporaryDirectory() as folder:
        for name in C_HEADERS:
            Path(folder, name).touch()
        command = ["cc", "-E", "-P", "-w", "-nostdinc", f"-I{folder}", "-D__attribute__(x)=", str(header)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def used_names() -> set[str]:
    """The members and constants that the shim and the provider mention."""
    files = [*ROOT.glob("native/**/*.c"), *ROOT.glob("src/ortkiln/provider/*.py")]
    text = "".join(file.read_text() for file in files)
    return {*re.findall(r"(?:\.|->)(\w+)", text), *re.findall(rf"\b(?:{'|'.join(CONSTANT_PREFIXES)})\w+", text)}


def definitions(node: c_ast.Node) -> Iterator[c_ast.Node]:
    if (isinstance(node, c_ast.Struct) and node.decls) or (isinstance(node, c_ast.Enum) and node.values):
        yield node
    for child in node:
        yield from definitions(child)


def erased(node: c_ast.Node) -> str:
    """A type with the same representation that needs no declaration: enums are int, the rest is void."""
    depth = 0
    while isinstance(node, c_ast.PtrDecl | c_ast.ArrayDecl):
        depth, node = depth + 1, node.type
    if isinstance(node, c_ast.FuncDecl):
        return "void*"
    name = " ".join(node.type.names) if isinstance(node.type, c_ast.IdentifierType) else node.type.name
    if name == "OrtStatusPtr":
        return "void*"
    if name in (*SCALARS, "char", "int"):
        base = f"const {name}" if "const" in node.quals else name
    else:
        base = "int" if name in ENUMS else "void"
    return base + "*" * depth


def table(struct: c_ast.Struct, used: set[str]) -> Iterator[str]:
    yield "typedef struct {"
    for is_used, run in itertools.groupby(enumerate(struct.decls), lambda slot: slot[1].name in used):
        slots = list(run)
        if not is_used:
            yield f"  void* unused_{slots[0][0]}[{len(slots)}];"
            continue
        for _, member in slots:
            if isinstance(member.type, c_ast.PtrDecl):
                function = member.type.type
                parameters = ", ".join(erased(parameter.type) for parameter in function.args.params)
                yield f"  {erased(function.type)} (*{member.name})({parameters});"
            else:
                yield f"  {erased(member.type)} {member.name};"
    yield f"}} {struct.name};"


def constants(enum: c_ast.Enum, used: set[str]) -> Iterator[str]:
    values: dict[str, int] = {}
    value = -1
    for item in enum.values.enumerators:
        match item.value:
            case None:
                value += 1
            case c_ast.ID():
                value = values[item.value.name]
            case c_ast.UnaryOp(op="-"):
                value = -int(item.value.expr.value, 0)
            case _:
                value = int(item.value.value, 0)
        values[item.name] = value
    return (f"#define {name} {value}" for name, value in values.items() if name in used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path, help="the path of onnxruntime_c_api.h")
    header = parser.parse_args().header

    typedefs = "".join(f"typedef int {name};\n" for name in SCALARS)
    defined = {node.name: node for node in definitions(CParser().parse(typedefs + preprocess(header)))}
    used = used_names()

    lines = [
        "// Generated by scripts/generate_abi.py. Do not edit.",
        "",
        f"#define ORT_API_VERSION {OLDEST_API_VERSION}",
    ]
    for name in ENUMS:
        lines += constants(defined[name], used)
    for name in TABLES:
        lines += ["", *table(defined[name], used)]
    (ROOT / "native/ort_abi.h").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
