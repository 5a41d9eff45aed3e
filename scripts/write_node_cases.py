"""Writes cases of ONNX's node suite as test-case folders, which the `onnx` package no longer ships."""

import argparse
import json
import random
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases


def to_proto(value, declared):
    if isinstance(value, onnx.TensorProto):
        return value
    if declared.type.HasField("sequence_type"):
        return numpy_helper.from_list(value, declared.name)
    if declared.type.HasField("optional_type"):
        return numpy_helper.from_optional(value, declared.name)
    return numpy_helper.from_array(np.asarray(value), declared.name)


def write_case(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))
    for number, (inputs, outputs) in enumerate(case.data_sets):
        (data_set := folder / f"test_data_set_{number}").mkdir(exist_ok=True)
        graph = case.model.graph
        for kind, values, declared in (("input", inputs, graph.input), ("output", outputs, graph.output)):
            for position, pair in enumerate(zip(values, declared, strict=False)):
                (data_set / f"{kind}_{position}.pb").write_bytes(to_proto(*pair).SerializeToString())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000, help="how many, chosen with a fixed seed")
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    for case in random.Random(0).sample(cases, min(arguments.count, len(cases))):
        write_case(case, arguments.folder / case.name)


if __name__ == "__main__":
    main()
