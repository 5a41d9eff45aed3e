"""Loads and stores in a CPU kernel's flat buffers."""

from __future__ import annotations

from dataclasses import dataclass

from ortkiln.backends.codegen.mlir import Code, Value, type_text
from ortkiln.graph.core import BOOL, I32, U8, DType
from ortkiln.targets import Dot

POINTER = "!llvm.ptr"


def element_type(dtype: DType) -> DType:
    return U8 if dtype == BOOL else dtype


@dataclass(frozen=True)
class Memref:
    """Offsets count elements. A vector needs only its elements' alignment.

    It is a bare pointer: MLIR's `memref` takes longer to lower, and leaves LLVM its descriptors to clear away.
    """

    pointer: Value
    dtype: DType

    @classmethod
    def on_stack(cls, code: Code, dtype: DType, length: int) -> Memref:
        text = f"llvm.alloca {code.constant(length)} x {type_text(element_type(dtype))} : (i64) -> {POINTER}"
        return cls(code.effect(text, opaque=POINTER), dtype)

    @property
    def code(self) -> Code:
        return self.pointer.code

    @property
    def _aligned(self) -> str:
        return f"<{{alignment = {self.dtype.itemsize} : i64}}>"

    def at(self, offset: Value | int) -> Value:
        """The address of an element, or for a vector of offsets that of each."""
        if isinstance(offset, Value):
            index, types, lanes = offset.name, f"{POINTER}, {offset.type}", offset.lanes
        else:
            return self.at(self.code.constant(offset)) if offset else self.pointer
        result, element = f"vector<{lanes}x{POINTER}>" if lanes else POINTER, type_text(element_type(self.dtype))
        text = f"llvm.getelementptr {self.pointer}[{index}] : ({types}) -> {result}, {element}"
        return self.code.pure(text, opaque=result)

    def load(self, offset: Value | int, lanes: int = 0, mask: Value | None = None) -> Value:
        """Consecutive elements. Lanes outside the mask are not read, and are 0."""
        if lanes and mask:
            return self._masked("load", self.at(offset), mask)
        dtype = element_type(self.dtype)
        return self.code.cast(self._read(offset, dtype, lanes), self.dtype)

    def _read(self, offset: Value | int, dtype: DType, lanes: int) -> Value:
        text = f'"llvm.load"({self.at(offset)}) {self._aligned} : ({POINTER}) -> {type_text(dtype, lanes)}'
        return self.code.effect(text, dtype, lanes)

    def _masked(self, verb: str, address: Value, mask: Value) -> Value:
        zero = self.code.constant(0, element_type(self.dtype), mask.lanes)
        types = f"({address.type}, {mask.type}, {zero.type}) -> {zero.type}"
        text = f'"llvm.intr.masked.{verb}"({address}, {mask}, {zero}) {self._aligned} : {types}'
        return self.code.cast(self.code.effect(text, zero.dtype, zero.lanes), self.dtype)

    def load_words(self, offset: Value, dot: Dot, lanes: int = 0) -> Value:
        """Consecutive words of the elements that `dot` multiplies."""
        return self.load(offset, lanes) if dot is Dot.FLOAT else self._read(offset, I32, lanes)

    def gather(self, base: Value | int, offsets: Value, mask: Value | None) -> Value:
        """Without a mask it loads lane by lane, which is faster than most processors' instruction."""
        code, start = self.code, Memref(self.at(base), self.dtype)
        if mask:
            return self._masked("gather", start.at(offsets), mask)
        vector = code.constant(0, element_type(self.dtype), offsets.lanes)
        for lane in map(code.constant, range(offsets.lanes)):
            offset = code.pure(f"llvm.extractelement {offsets}[{lane} : i64] : {offsets.type}", offsets.dtype)
            text = f"llvm.insertelement {start._read(offset, vector.dtype, 0)}, {vector}[{lane} : i64] : {vector.type}"
            vector = code.pure(text, vector.dtype, vector.lanes)
        return code.cast(vector, self.dtype)

    def store(self, value: Value, offset: Value | int, mask: Value | None = None) -> None:
        value = self.code.cast(value, element_type(self.dtype))
        operands, types, name = f"{value}, {self.at(offset)}", f"{value.type}, {POINTER}", "llvm.store"
        if value.lanes and mask:
            operands, types, name = f"{operands}, {mask}", f"{types}, {mask.type}", "llvm.intr.masked.store"
        self.code.emit(f'"{name}"({operands}) {self._aligned} : ({types}) -> ()')

    def prefetch(self, offset: Value, locality: int) -> None:
        """Locality 3 is the first-level cache and 2 the second. An offset past the end is harmless."""
        how = f"rw = 0 : i32, hint = {locality} : i32, cache = 1 : i32"
        self.code.emit(f'"llvm.intr.prefetch"({self.at(offset)}) <{{{how}}}> : ({POINTER}) -> ()')
