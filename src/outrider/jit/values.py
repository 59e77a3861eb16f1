"""Scalars and vectors in generated code, with Python's operators.

Numbers and scalars spread across a vector's lanes as in NumPy. Float operations are emitted
without fast-math flags, so LLVM keeps their order and their rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

from outrider.jit.emitter import F16, F32, I1, I32, I64, builder, call_external

Operand: TypeAlias = "Value | int | float"


def _arithmetic(
    on_integers: str, on_floats: str = "", *, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = _alike(other, self) if swapped else _alike(self, other)
        emit = getattr(builder(), on_floats if left.is_float else on_integers)
        return Value(emit(left.raw, right.raw))

    return operator


def _comparison(relation: str) -> Callable[[Value, Operand], Value]:
    def operator(self: Value, other: Operand) -> Value:
        left, right = _alike(self, other)
        compare = builder().fcmp_ordered if left.is_float else builder().icmp_signed
        return Value(compare(relation, left.raw, right.raw))

    return operator


@dataclass(frozen=True, eq=False)
class Value:
    raw: ir.Value

    __add__ = _arithmetic("add", "fadd")
    __radd__ = _arithmetic("add", "fadd", swapped=True)
    __sub__ = _arithmetic("sub", "fsub")
    __rsub__ = _arithmetic("sub", "fsub", swapped=True)
    __mul__ = _arithmetic("mul", "fmul")
    __rmul__ = _arithmetic("mul", "fmul", swapped=True)
    __truediv__ = _arithmetic("", "fdiv")
    __rtruediv__ = _arithmetic("", "fdiv", swapped=True)
    __floordiv__ = _arithmetic("udiv")
    __rfloordiv__ = _arithmetic("udiv", swapped=True)
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("ashr")
    shift_in_zeros = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("a generated value is unknown until it runs: use `when` or `select`")

    def __neg__(self) -> Value:
        return Value(builder().fneg(self.raw)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return Value(builder().not_(self.raw))

    def __abs__(self) -> Value:
        if self.is_float:
            return intrinsic(f"llvm.fabs.{self.suffix}", self.raw.type, self)
        return select(self < 0, -self, self)

    def __getitem__(self, lane: Value | int) -> Value:
        return Value(builder().extract_element(self.raw, as_value(lane).raw))

    @property
    def lanes(self) -> int:
        return self.raw.type.count if isinstance(self.raw.type, ir.VectorType) else 1

    @property
    def element(self) -> ir.Type:
        return self.raw.type.element if self.lanes > 1 else self.raw.type

    @property
    def is_float(self) -> bool:
        return self.element in (F16, F32)

    @property
    def suffix(self) -> str:
        """Spell this value's type as LLVM does in the name of an intrinsic."""
        element = f"{'f' if self.is_float else 'i'}{bits_of(self.element)}"
        return f"v{self.lanes}{element}" if self.lanes > 1 else element

    def to(self, element: ir.Type) -> Value:
        """Convert the numbers to another type. Integers count as signed."""
        if element == self.element:
            return self
        emit, wider = builder(), bits_of(element) > bits_of(self.element)
        if element in (F16, F32):
            convert = (emit.fpext if wider else emit.fptrunc) if self.is_float else emit.sitofp
        else:
            convert = emit.fptosi if self.is_float else emit.sext if wider else emit.trunc
        return Value(convert(self.raw, vector_type(element, self.lanes)))

    def view(self, element: ir.Type) -> Value:
        """Reinterpret the bits as another type."""
        lanes = self.lanes * bits_of(self.element) // bits_of(element)
        return Value(builder().bitcast(self.raw, vector_type(element, lanes)))

    def spread(self, lanes: int) -> Value:
        """Broadcast a scalar to every lane."""
        if self.lanes == lanes:
            return self
        blank = ir.Constant(ir.VectorType(self.element, lanes), ir.Undefined)
        first = builder().insert_element(blank, self.raw, ir.Constant(I32, 0))
        return Value(first).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], more: Value | None = None) -> Value:
        """Gather these lanes. Those of `more` are numbered after our own."""
        order = list(lanes)
        indices = ir.Constant(ir.VectorType(I32, len(order)), order)
        return Value(
            builder().shuffle_vector(self.raw, (self if more is None else more).raw, indices)
        )

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Fold the upper half of the lanes onto the lower, until one is left."""
        if self.lanes == 2:
            return combine(self[0], self[1])
        half = self.lanes // 2
        return combine(self.pick(range(half)), self.pick(range(half, 2 * half))).reduce(combine)

    def sum(self) -> Value:
        return self.reduce(lambda left, right: left + right)

    def max(self) -> Value:
        return self.reduce(maximum)


def bits_of(element: ir.Type) -> int:
    return 16 if element == F16 else 32 if element == F32 else int(element.width)


def vector_type(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes > 1 else element


def constant(number: float, element: ir.Type, lanes: int = 1) -> Value:
    scalar = ir.Constant(element, float(number) if element == F32 else number)
    return Value(
        ir.Constant(vector_type(element, lanes), [scalar] * lanes) if lanes > 1 else scalar
    )


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return constant(operand, F32 if isinstance(operand, float) else I64)


def constants(numbers: Sequence[int], element: ir.Type) -> Value:
    return Value(ir.Constant(ir.VectorType(element, len(numbers)), list(numbers)))


def vector_of(scalars: Sequence[Value]) -> Value:
    vector = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.raw, ir.Constant(I32, lane))
    return Value(vector)


def lane_numbers(lanes: int) -> Value:
    return constants(range(lanes), I32)


def intrinsic(name: str, result: ir.Type, *arguments: Value) -> Value:
    return Value(call_external(name, result, [argument.raw for argument in arguments]))


def opaque(x: Value, register_class: str) -> Value:
    """Force `x` into a register here, and hide it from the optimizer. This emits no code."""
    signature = ir.FunctionType(x.raw.type, [x.raw.type])
    return Value(builder().asm(signature, "", f"={register_class},0", [x.raw], side_effect=True))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = _alike(if_true, if_false)
    lanes = max(first.lanes, condition.lanes)
    return Value(builder().select(condition.raw, first.spread(lanes).raw, second.spread(lanes).raw))


def maximum(left: Value, right: Operand) -> Value:
    """Return the larger value. A NaN on the left is kept."""
    return select(left < right, right, left)


def minimum(left: Value, right: Operand) -> Value:
    """Return the smaller value. A NaN on the left is kept."""
    return select(left > right, right, left)


def sqrt(x: Value) -> Value:
    return intrinsic(f"llvm.sqrt.{x.suffix}", x.raw.type, x)


def lane_bits(condition: Value) -> Value:
    """Return an integer whose bit i is the condition's lane i."""
    return Value(builder().zext(condition.view(ir.IntType(condition.lanes)).raw, I64))


def leading_zeros(x: Value) -> Value:
    """Count the leading zero bits of `x`, which must not be 0."""
    return intrinsic(f"llvm.ctlz.{x.suffix}", x.raw.type, x, constant(1, I1))


def trailing_zeros(x: Value) -> Value:
    """Count the trailing zero bits of `x`, which must not be 0."""
    return intrinsic(f"llvm.cttz.{x.suffix}", x.raw.type, x, constant(1, I1))


def _alike(left: Operand, right: Operand) -> tuple[Value, Value]:
    if not isinstance(left, Value):
        right = as_value(right)
        left = constant(left, right.element, right.lanes)
    elif not isinstance(right, Value):
        right = constant(right, left.element, left.lanes)
    lanes = max(left.lanes, right.lanes)
    return left.spread(lanes), right.spread(lanes)
