"""A back end in NumPy, for `pytest --interpret`: it tests the rules and fusions without waiting for the compiler."""

from collections import ChainMap

import numpy as np

from ortkiln.backends.interface import RunFailure
from ortkiln.graph import dims, ops
from ortkiln.graph.evaluate import constant_value, evaluate
from ortkiln.steps.kernels import expand_fused


class Interpreter:
    cached, code = False, None

    def __init__(self, program):
        self.program = program
        expand_fused(program.graph, {}, None)

    def load(self, shared):
        return self

    def run(self, inputs, sizes, outputs, allocate):
        g = self.program.graph
        run = Run(dict(zip(g.input_symbols, sizes, strict=True)))
        results = run.block(g.main, inputs, ChainMap())
        if run.failures:
            raise RunFailure(run.failures[0])
        in_place = iter(outputs)
        for position, result in enumerate(results):
            shape = run.resolve(self.program.output_shapes[position])
            output = next(in_place) if position in self.program.guard.in_place else allocate(position, shape)
            output[...] = result.reshape(output.shape)


class Run:
    def __init__(self, symbols):
        self.symbols, self.failures = symbols, []

    def resolve(self, value):
        if isinstance(value, tuple):
            return tuple(map(self.resolve, value))
        return dims.substitute(value, self.symbols) if isinstance(value, dims.Poly) else value

    def block(self, block, args, outer):
        values = outer.new_child(dict(zip(block.parameters, args, strict=True)))

        def read(tensor):
            return values[tensor] if tensor in values else constant_value(tensor)

        for node in block.nodes:
            values[node] = self.node(node, [read(arg) for arg in node.args], values)
        return [read(result) for result in block.results]

    def node(self, node, args, values):
        attrs = node.attrs
        if node.op is ops.CHECK:
            if not self.resolve(attrs.condition):
                raise RunFailure([*self.failures, attrs.failure][0])
        elif node.op is ops.VERIFY:
            self.failures += [attrs.failure] * bool(args[0].any())
        elif node.op is ops.READ:
            self.symbols.update(zip(attrs.symbols, map(int, args[0].flat), strict=True))
        elif node.op is ops.DIMS:
            sizes = [self.resolve(size) % 2**64 for size in node.content.flat]
            return np.array(sizes, np.uint64).astype(node.dtype).reshape(node.shape)
        elif node.op is ops.IF:
            results = self.block(attrs.bodies[not self.resolve(attrs.condition)], [], values)
            self.symbols.update({size.outer: results[size.position].shape[size.axis] for size in attrs.varying})
            return results
        elif node.op is ops.LOOP:
            return self.loop(attrs, args, values)
        elif node.op is ops.RESULT:
            return np.asarray(args[0][attrs.position], node.dtype).reshape(self.resolve(node.shape))
        else:
            shape = self.resolve(node.shape)
            result = evaluate(node.op, args, attrs and attrs._make(map(self.resolve, attrs)), shape, node.dtype)
            assert result.shape == shape, f"{node} gave {result.shape}, not {shape}"
            return result
        return None

    def loop(self, flow, carried, values):
        [body] = flow.bodies
        stacks = [[] for _ in body.results[len(carried) :]]
        count, proceed, trips = 0, self.resolve(flow.enter), self.resolve(flow.trips)
        while proceed and count < trips:
            self.symbols[flow.index] = count
            self.symbols.update({size.inner: carried[size.position].shape[size.axis] for size in flow.varying})
            results = self.block(body, carried, values)
            carried = results[: len(carried)]
            for stack, result in zip(stacks, results[len(carried) :], strict=True):
                stack.append(result)
            count, proceed = count + 1, self.resolve(flow.proceed)
        self.symbols[flow.count] = count
        self.symbols.update({size.outer: carried[size.position].shape[size.axis] for size in flow.varying})
        return [*carried, *stacks]
