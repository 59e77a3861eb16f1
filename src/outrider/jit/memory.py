"""Typed pointers in generated code."""

from __future__ import annotations

from dataclasses import dataclass

from llvmlite import ir

from outrider.jit.emitter import ADDRESS, I8, I32, I64, VOID, builder, call_external
from outrider.jit.values import Value, as_value, bits_of, constant, lane_numbers, vector_type

CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address of `element`s. Offsets count elements, and nothing needs to be aligned."""

    raw: ir.Value
    element: ir.Type

    @classmethod
    def at(cls, address: Value, element: ir.Type) -> Pointer:
        return cls(builder().inttoptr(address.raw, ADDRESS), element)

    @property
    def address(self) -> Value:
        return Value(builder().ptrtoint(self.raw, I64))

    def view(self, element: ir.Type) -> Pointer:
        return Pointer(self.raw, element)

    def __add__(self, offset: Value | int) -> Pointer:
        distance = as_value(offset * (bits_of(self.element) // 8))
        return Pointer(builder().gep(self.raw, [distance.raw]), self.element)

    def __getitem__(self, index: Value | int) -> Value:
        return (self + index).load(1)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        (self + index).store(value)

    def load(self, lanes: int) -> Value:
        return Value(builder().load(self._to(vector_type(self.element, lanes)), align=1))

    def store(self, value: Value) -> None:
        assert value.element == self.element
        builder().store(value.raw, self._to(value.raw.type), align=1)

    def store_first(self, count: Value, value: Value) -> None:
        """Store the first `count` lanes, and leave the memory after them alone."""
        mask = lane_numbers(value.lanes) < count.to(I32)
        arguments = [value.raw, self._to(value.raw.type), mask.raw]
        call_external(f"llvm.masked.store.{value.suffix}.p0", VOID, arguments)

    def prefetch(self) -> None:
        """Start to read this cache line. Any address is safe."""
        for_reading, keep_close, as_data = (constant(flag, I32).raw for flag in (0, 3, 1))
        call_external("llvm.prefetch.p0", VOID, [self.raw, for_reading, keep_close, as_data])

    def load_acquire(self) -> Value:
        return Value(builder().load_atomic(self._to(I64), "acquire", 8))

    def store_release(self, value: Value | int) -> None:
        builder().store_atomic(as_value(value).raw, self._to(I64), "release", 8)

    def swap_if(self, expected: Value, new: Value) -> Value:
        """Atomically replace `expected` with `new`, and say whether it was there."""
        outcome = builder().cmpxchg(self._to(I64), expected.raw, new.raw, "acq_rel", "acquire")
        return Value(builder().extract_value(outcome, 1))

    def _to(self, pointee: ir.Type) -> ir.Value:
        return builder().bitcast(self.raw, pointee.as_pointer())


def constant_table(name: str, data: bytes) -> Pointer:
    """Point to bytes that are compiled into the code, once for each `name`."""
    module = builder().module
    if name not in module.globals:
        table = ir.GlobalVariable(module, ir.ArrayType(I8, len(data)), name)
        table.initializer = ir.Constant(table.value_type, bytearray(data))
        table.global_constant, table.linkage, table.align = True, "private", CACHE_LINE
    return Pointer(builder().bitcast(module.globals[name], ADDRESS), I8)


@dataclass(frozen=True, eq=False)
class Strided:
    """A two-dimensional array whose rows begin `stride` elements apart. Indexing gives a row."""

    base: Pointer
    stride: Value

    def __getitem__(self, row: Value) -> Pointer:
        return self.base + row * self.stride
