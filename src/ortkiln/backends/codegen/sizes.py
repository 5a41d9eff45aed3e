"""Symbolic integers in MLIR."""

from __future__ import annotations

from collections.abc import Callable

from ortkiln.backends.codegen.arithmetic import instruction
from ortkiln.backends.codegen.mlir import Code, Value
from ortkiln.graph import dims, ops
from ortkiln.graph.core import I32, I64
from ortkiln.graph.dims import Atom, Dim


class Sizes:
    """Evaluates `Dim`s as int64. A symbol is bound in `code.known`, or else comes from `resolve`."""

    def __init__(self, code: Code, resolve: Callable[[Atom], Value | None] | None = None) -> None:
        self._code, self._resolve = code, resolve

    def __call__(self, dim: Dim) -> Value:
        code = self._code
        if isinstance(dim, int):
            return code.constant(dim)
        if (known := code.known.get(dim)) is None:
            terms = [self._term(monomial, coefficient) for monomial, coefficient in dim.terms.items()]
            terms.sort(key=lambda term: term.lanes)  # scalars are added before they are spread
            known = code.known[dim] = sum(terms[1:], terms[0])
        return known

    def holds(self, condition: Dim) -> Value:
        return self(condition) > 0

    def _term(self, monomial: dims.Monomial, coefficient: int) -> Value:
        factors = [self._atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(self._code.constant(coefficient))
        factors.sort(key=lambda factor: factor.lanes)
        result = factors[0]
        for factor in factors[1:]:
            result = result * factor
        return result

    def _atom(self, atom: Atom) -> Value:
        known = self._code.known
        if self._resolve is None:
            for inner in dims.inside_out([atom.dim], known.__contains__):
                known[inner] = self.function(inner)
        elif atom not in known:
            known[atom] = self._resolve(atom) or self.function(atom)
        value: Value = known[atom]
        return value

    def function(self, atom: Atom) -> Value:
        code = self._code
        assert atom.kind != "symbol", f"{atom} is not bound"
        args = [self(arg) for arg in atom.args]
        if atom.kind in ("min", "max"):
            return code.apply(ops.BY_NAME[atom.kind], *args)
        if atom.kind in ("less", "equal"):
            return code.cast(code.apply(ops.BY_NAME[atom.kind], *args), I64)
        if atom.kind == "select":
            return code.where(args[0] > 0, args[1], args[2])
        if atom.kind == "wrap":  # int64 has wrapped by itself
            return args[0] if atom.args[1] == 64 else code.cast(code.cast(args[0], I32), I64)
        if atom.kind == "broadcast":
            result = args[0]
            for arg in args[1:]:
                result = code.where(code.equal(result, 1), arg, result)
            return result
        a, b = args
        least_a, least_b = (dims.bounds(arg)[0] for arg in atom.args)
        if least_b == 0:
            b = code.apply(ops.MAX, b, 1)
        if least_a >= 0 and least_b >= 0:
            return code.bitcast(instruction(code, ops.DIV, code.bitcast(a, "u8"), code.bitcast(b, "u8")), I64)
        quotient = instruction(code, ops.DIV, a, b) if least_b >= 0 else a / b
        remainder = a - quotient * b
        rounded_up = remainder < 0 if least_b >= 0 else ~code.equal(remainder, 0) & ((remainder ^ b) < 0)
        return quotient - code.cast(rounded_up, I64)
