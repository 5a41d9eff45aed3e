"""`stages.py [PAGE]` prints the stages of the model in docs/internals/walkthrough.md into that page, or into a copy."""

import re
import sys
from collections import Counter
from pathlib import Path

import onnxruntime as ort

import ortkiln
from ortkiln.backends.cpu.backend import CpuBackend
from ortkiln.backends.cpu.module import CpuModule
from ortkiln.graph import dims
from ortkiln.graph.op import keywords
from ortkiln.options import Options
from ortkiln.provider.request import Request
from ortkiln.steps.records import THREADS, Barrier, Dispatch, Reserve
from ortkiln.variants.settings import Settings
from ortkiln.variants.variant import build_variant, trace_whole

PAGE = Path(__file__).parents[2] / "docs/internals/walkthrough.md"
_MODEL = re.compile(r"```python\n(.*?)```", re.DOTALL)
_STAGE = re.compile(r"(<!-- stage: (\w+) -->\n\n```\w+\n).*?```", re.DOTALL)
_OPTIONS = Options(target_cpu="x86-64-v3")  # so that every machine prints the same
_BATCH, _THREADS = 1000, 2


def size_text(size):
    return re.sub(r"s\d+", "batch", str(size).removeprefix("1*"))  # the model's only symbol


def graph_text(g, stored=None):
    """One node a line, without checks, unused nodes, and the constant expressions that are worked out at load."""
    names, counts = {g.main.parameters[0]: "x"}, Counter()

    def name(tensor):
        if tensor not in names:
            stem = "c" if tensor.is_constant else "t"
            names[tensor] = f"{stem}{counts[stem]}"
            counts[stem] += 1
        return names[tensor]

    def operand(tensor):
        return f"{name(tensor)}{list(tensor.shape)}" if tensor.is_constant else name(tensor)

    used = {*g.main.results, *(arg for node in g.main.nodes for arg in node.args)}
    for node in g.main.nodes:
        if node.is_constant or node not in used:
            continue
        operands = [*map(operand, node.args), *(f"{key}={value}" for key, value in keywords(node.attrs).items())]
        epilogue = "".join(f" then {op}" for op, _, _ in node.epilogue.steps)
        mark = "" if stored is None else "stored  " if node in stored else "        "
        shape = ", ".join(map(size_text, node.shape))
        yield f"{mark}{name(node)}[{shape}] = {node.op}({', '.join(operands)}){epilogue}"


def buffers_text(buffers):
    return " ".join(f"{memory.name.lower()}{number}" for memory, number in buffers)


def steps_text(steps):
    for step in steps:
        match step:
            case Reserve():
                yield f"Reserve   {buffers_text([step.slot])}, {size_text(step.length)} bytes"
            case Dispatch():
                reads = [buffer for buffer in step.buffers if buffer not in step.writes]
                yield f"Dispatch  {step.kernel}: {buffers_text(reads)} -> {buffers_text(step.writes)}"
            case _:
                yield type(step).__name__


def batch_text(step_list):
    known = {step_list.guard.symbols[0]: _BATCH, THREADS: _THREADS}
    first = after = 0
    for step in step_list.steps:
        if isinstance(step, Barrier):
            after = first
        elif isinstance(step, Dispatch):
            groups = dims.substitute(dims.product(step.grid), known)
            yield f"{step.kernel}: workgroups {first} to {first + groups - 1}, once {after} are done"
            first += groups


def loops_text(kernel):
    depth = 0
    for line in kernel.splitlines():
        if depth or line.startswith("scf.for"):
            yield "  " * depth + line
            depth += line.endswith("{") - line.endswith("}")


class _Printer(CpuBackend):
    """Goes as far as the MLIR, and compiles nothing."""

    def build(self, program):
        self.stages = {"fused": list(graph_text(program.graph))}
        module = CpuModule(program, self.target, self.options)
        self.stages["schedule"] = list(graph_text(program.graph, module._schedule.stored))
        self.stages["steps"] = list(steps_text(module._steps.steps))
        self.stages["batch"] = list(batch_text(module._steps))
        *_, last = module._library._entries
        self.stages["kernel"] = list(loops_text(last))


def stages_of(model):
    ortkiln.register()
    options = ort.SessionOptions()
    device = next(d for d in ort.get_ep_devices() if d.device.metadata.get("iree.driver") == "local-task")
    options.add_provider_for_devices([device], {})
    with Request(only_graphs=True).attach(options) as report:
        ort.InferenceSession(model.SerializeToString(), options)
    source, printer = report.graphs[0], _Printer(_OPTIONS, _THREADS, print)
    settings = Settings(_OPTIONS, "local-task", printer, _THREADS, allow_fallback=False, warn=print)
    traced = trace_whole(source, settings)
    core = list(graph_text(traced.graph))
    offered = [f"{node.outputs[0]} = {node.op_type}({', '.join(node.inputs)})" for node in source.nodes]
    build_variant(source, traced, settings)
    return {"source": offered, "core": core, **printer.stages}


def updated(page):
    names = {}
    exec(_MODEL.search(page)[1], names)
    stages = stages_of(names["model"])
    assert {name for _, name in _STAGE.findall(page)} == set(stages), "the page must mark each stage"
    return _STAGE.sub(lambda found: found[1] + "\n".join([*stages[found[2]], "```"]), page)


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else PAGE
    path.write_text(updated(path.read_text("utf-8")), "utf-8")
