"""Exposes a kernel as a Python built-in function, through the stable C API.

After a forward pass the processor's caches are cold, and ctypes then takes tens of microseconds to
make a call. A built-in also keeps the GIL, which could take longer still to get back.
"""

import ctypes
from collections.abc import Callable

from llvmlite import binding, ir

from outrider.jit.emitter import ADDRESS, I64, builder, call_external, writing
from outrider.jit.flow import loop
from outrider.jit.values import Value

_METH_FASTCALL = 0x80
_AS_INTEGER, _FROM_INTEGER = "PyLong_AsLongLong", "PyLong_FromLongLong"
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
    """Emit `PyObject *name(self, arguments, count)`, which runs the kernel's single item."""
    signature = ir.FunctionType(ADDRESS, [ADDRESS, ADDRESS.as_pointer(), I64])
    entry = ir.Function(kernel.module, signature, name)
    _, arguments, count = entry.args
    with writing(entry):
        emit = builder()
        words = emit.alloca(I64, count)
        for index in loop(Value(count)):
            argument = emit.load(emit.gep(arguments, [index.raw]))
            emit.store(call_external(_AS_INTEGER, I64, [argument]), emit.gep(words, [index.raw]))
        emit.call(kernel, [emit.bitcast(words, ADDRESS), I64(0), I64(1), I64(0)])
        emit.ret(call_external(_FROM_INTEGER, ADDRESS, [I64(0)]))


def declare_c_api() -> None:
    """Give the linker the addresses of the C API functions that the entry points call."""
    for symbol in _AS_INTEGER, _FROM_INTEGER:
        binding.add_symbol(symbol, ctypes.cast(ctypes.pythonapi[symbol], ctypes.c_void_p).value)


def as_builtin(name: str, entry: int, owner: object) -> Callable[..., object]:
    """Wrap an entry point as a Python function, which keeps `owner`, and so the code, alive."""
    definition = _MethodDefinition(name.encode(), entry, _METH_FASTCALL, None)
    function: Callable[..., object] = _new_function(
        ctypes.addressof(definition), (definition, owner), None
    )
    return function
