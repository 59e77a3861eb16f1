"""Control flow in generated code.

`for i in loop(n)` emits a loop that runs later. Python's own `for i in range(n)` unrolls.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

from llvmlite import ir

from outrider.jit.emitter import VOID, builder, writing
from outrider.jit.memory import Pointer
from outrider.jit.values import Operand, Value, as_value, lane_bits, trailing_zeros


class Variable:
    """A value that changes inside loops and branches. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        first = as_value(initial).raw
        # LLVM moves a stack slot into a register only if the entry block allocates it.
        with builder().goto_entry_block():
            self._slot = builder().alloca(first.type)
            builder().store(first.type(None), self._slot)
        builder().store(first, self._slot)

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(as_value(new).raw, self._slot)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with builder().if_then(condition.raw):
        yield


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    emit = builder()
    test, body, after = (emit.append_basic_block(name) for name in ("test", "body", "after"))
    emit.branch(test)
    emit.position_at_end(test)
    emit.cbranch(condition().raw, body, after)
    emit.position_at_end(body)
    yield
    emit.branch(test)
    emit.position_at_end(after)


def loop(stop: Value | int, *, start: Value | int = 0, step: Value | int = 1) -> Iterator[Value]:
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        yield index.value
        index.value += step


def true_lanes(condition: Value) -> Iterator[Value]:
    """Loop over the indices of the true lanes, lowest first. There must be under 64 lanes."""
    left = Variable(lane_bits(condition))
    with repeat_while(lambda: left.value > 0):
        yield trailing_zeros(left.value)
        left.value &= left.value - 1


def specialized(count: Value, most: int) -> Iterator[int]:
    """Emit the body once for each count from 1 to `most`; the one that equals `count` runs."""
    for known in range(1, most + 1):
        with when(count.equals(known)):
            yield known


def out_of_line(body: Callable[..., None], *arguments: object) -> None:
    """Emit `body(*arguments)` as a function of its own, where it has all the registers.

    The generated values among the arguments, and inside dataclasses, become its parameters.
    """
    module, passed = builder().module, list[ir.Value]()
    for argument in arguments:
        _rebound(argument, passed.append)
    signature = ir.FunctionType(VOID, [raw.type for raw in passed])
    function = ir.Function(module, signature, module.get_unique_name(builder().function.name))
    function.linkage = "internal"
    function.attributes.add("noinline")
    parameters = iter(function.args)
    with writing(function):
        body(*[_rebound(argument, lambda _: next(parameters)) for argument in arguments])
    builder().call(function, passed)


def _rebound(thing: Any, bind: Callable[[ir.Value], ir.Value]) -> Any:
    if isinstance(thing, ir.Value):
        return bind(thing)
    if not is_dataclass(thing) or isinstance(thing, type):
        return thing
    return replace(thing, **{f.name: _rebound(getattr(thing, f.name), bind) for f in fields(thing)})


def call_address(address: Value, *arguments: Value | Pointer) -> None:
    signature = ir.FunctionType(VOID, [argument.raw.type for argument in arguments])
    function = builder().inttoptr(address.raw, signature.as_pointer())
    builder().call(function, [argument.raw for argument in arguments])
