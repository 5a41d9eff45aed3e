"""Loads and stores in a kernel's flat buffers."""

from __future__ import annotations

from dataclasses import dataclass

from ortkiln.backends.codegen.mlir import Code, Value, type_text
from ortkiln.graph.core import BOOL, I32, U8, DType
from ortkiln.targets import Dot


def element_type(dtype: DType) -> DType:
    return U8 if dtype == BOOL else dtype


@dataclass(frozen=True)
class Memref:
    """Offsets count elements. A vector needs only its elements' alignment."""

    code: Code
    name: str
    dtype: DType
    length: int | None = None
    space: str = ""  # an attribute, unless it is ordinary memory

    @classmethod
    def on_stack(cls, code: Code, dtype: DType, length: int) -> Memref:
        memory = cls(code, code.fresh_name(), dtype, length)
        code.emit(f"{memory.name} = memref.alloca() alignment = 64 : {memory.type}")
        return memory

    @property
    def type(self) -> str:
        return f"memref<{self.length or '?'}x{type_text(element_type(self.dtype))}{self.space and ', '}{self.space}>"

    def _at(self, offset: Value | int) -> str:
        return f"{self.name}[{self.code.index(offset)}]"

    def load(self, offset: Value | int, lanes: int = 0, mask: Value | None = None) -> Value:
        """Consecutive elements. Lanes outside the mask are not read, and are 0."""
        dtype = element_type(self.dtype)
        vector = type_text(dtype, lanes)
        if not lanes:
            text = f"memref.load {self._at(offset)} : {self.type}"
        elif mask is None:
            text = f"vector.load {self._at(offset)} : {self.type}, {vector}"
        else:
            operands = f"{self._at(offset)}, {mask}, {self.code.constant(0, dtype, lanes)}"
            text = f"vector.maskedload {operands} : {self.type}, {mask.type}, {vector} into {vector}"
        return self.code.cast(self.code.effect(text, dtype, lanes), self.dtype)

    def load_words(self, offset: Value, dot: Dot, lanes: int = 0) -> Value:
        """Consecutive words of the elements that `dot` multiplies."""
        if dot is Dot.FLOAT:
            return self.load(offset, lanes)
        code, elements, words = self.code, self.load(offset, (lanes or 1) * dot.group), type_text(I32, lanes or 1)
        loaded = code.pure(f"vector.bitcast {elements} : {elements.type} to {words}", I32, lanes or 1)
        return loaded if lanes else code.pure(f"vector.extract {loaded}[0] : i32 from {words}", I32)

    def gather(self, base: Value | int, offsets: Value, mask: Value | None) -> Value:
        code, dtype, lanes = self.code, element_type(self.dtype), offsets.lanes
        mask, zero = mask or code.constant(True, BOOL, lanes), code.constant(0, dtype, lanes)
        types = f"{self.type}, {offsets.type}, {mask.type}, {zero.type} into {zero.type}"
        text = f"vector.gather {self._at(base)}[{offsets}], {mask}, {zero} : {types}"
        return code.cast(code.effect(text, dtype, lanes), self.dtype)

    def store(self, value: Value, offset: Value | int, mask: Value | None = None) -> None:
        value = self.code.cast(value, element_type(self.dtype))
        if not value.lanes:
            self.code.emit(f"memref.store {value}, {self._at(offset)} : {self.type}")
        elif mask is None:
            self.code.emit(f"vector.store {value}, {self._at(offset)} : {self.type}, {value.type}")
        else:
            types = f"{self.type}, {mask.type}, {value.type}"
            self.code.emit(f"vector.maskedstore {self._at(offset)}, {mask}, {value} : {types}")

    def prefetch(self, offset: Value, locality: int) -> None:
        """Locality 3 is the first-level cache and 2 the second. An offset past the end is harmless."""
        self.code.emit(f"memref.prefetch {self._at(offset)}, read, locality<{locality}>, data : {self.type}")
