"""The LLVM function being generated, to which values and control flow add their instructions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
ADDRESS = I8.as_pointer()

_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


def builder() -> ir.IRBuilder:
    return _builder.get()


@contextmanager
def writing(function: ir.Function) -> Iterator[None]:
    """Direct all instructions into `function`, which returns void unless its body returns."""
    function.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(function.append_basic_block("entry")))
    try:
        yield
        if not builder().block.is_terminated:
            builder().ret_void()
    finally:
        _builder.reset(token)


def call_external(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call an LLVM intrinsic or a C function, and declare it on first use."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    module = builder().module
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return builder().call(function, arguments)
