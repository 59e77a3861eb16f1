"""The function that is being written. Values and control flow add their instructions to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from llvmlite import ir
from numba.core import cgutils

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
ADDRESS = I8.as_pointer()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def writing(function: ir.Function) -> Iterator[None]:
    """Emit the body of a function that returns nothing."""
    function.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(function.append_basic_block("entry")))
    try:
        yield
        builder().ret_void()
    finally:
        _builder.reset(token)


def call_intrinsic(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, arguments)
