"""Makes a kernel a built-in function of Python's, through the stable C API.

After a model's pass the processor's caches are cold, and ctypes then takes tens of microseconds to
make a call. A built-in also keeps the GIL, which could take longer still to get back.
"""

import ctypes
from collections.abc import Callable

from llvmlite import binding, ir
from numba.core import cgutils

from outrider.jit.emitter import ADDRESS, I64

_METH_FASTCALL = 0x80
_C_API = {
    "PyLong_AsLongLong": ir.FunctionType(I64, [ADDRESS]),
    "PyLong_FromLongLong": ir.FunctionType(ADDRESS, [I64]),
}
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def emit_entry(kernel: ir.Function, name: str) -> None:
    """`PyObject *name(self, arguments, count)`, which runs the kernel's single item."""
    as_integer, from_integer = (
        cgutils.get_or_insert_function(kernel.module, signature, symbol)
        for symbol, signature in _C_API.items()
    )
    signature = ir.FunctionType(ADDRESS, [ADDRESS, ADDRESS.as_pointer(), I64])
    entry = ir.Function(kernel.module, signature, name)
    _, arguments, count = entry.args
    emit = ir.IRBuilder(entry.append_basic_block())
    words = emit.alloca(I64, count)
    with cgutils.for_range(emit, count) as each:
        argument = emit.load(emit.gep(arguments, [each.index]))
        emit.store(emit.call(as_integer, [argument]), emit.gep(words, [each.index]))
    emit.call(kernel, [emit.bitcast(words, ADDRESS), I64(0), I64(1), I64(0)])
    emit.ret(emit.call(from_integer, [I64(0)]))


def declare_c_api() -> None:
    """Tell the linker where this interpreter keeps what the entries call."""
    for symbol in _C_API:
        binding.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value)


def as_builtin(name: str, entry: int, owner: object) -> Callable[..., object]:
    """The function keeps the code's `owner` alive."""
    definition = _MethodDefinition(name.encode(), entry, _METH_FASTCALL, None)
    function: Callable[..., object] = _new_function(
        ctypes.addressof(definition), (definition, owner), None
    )
    return function
