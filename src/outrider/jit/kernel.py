"""How kernels take their arguments.

A kernel generator is a function of a `Task` and of keyword-only arguments, annotated with the
aliases below. Every kernel compiles to one C signature, `void(int64 *arguments, int64 first,
int64 last, int64 thread)`. Addresses are always arguments, so compiled code fits any process.
"""

import inspect
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from outrider.jit.emitter import ADDRESS, F32, I8, I32, I64, VOID, writing
from outrider.jit.flow import loop
from outrider.jit.memory import Pointer, Strided
from outrider.jit.values import Value

Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
Bytes = Annotated[Pointer, I8]
Ints = Annotated[Pointer, I64]
Floats = Annotated[Pointer, F32]
ByteRows = Annotated[Strided, I8]
FloatRows = Annotated[Strided, F32]

# None is a null pointer.
Argument = int | float | NDArray[Any] | None


@dataclass(frozen=True)
class Task:
    """The share of a kernel's items that one thread has claimed."""

    first: Value
    last: Value
    thread: Value

    def items(self) -> Iterator[Value]:
        return loop(self.last, start=self.first)


@dataclass(frozen=True)
class Kernel:
    generate: Callable[..., None]
    # A kernel that takes only microseconds also gets a cheap entry point: see `Library.builtin`.
    builtin: bool = False

    @cached_property
    def _parameters(self) -> dict[str, tuple[Any, ...]]:
        parameters = inspect.signature(self.generate).parameters.values()
        return {p.name: get_args(p.annotation) for p in parameters if p.kind is p.KEYWORD_ONLY}

    def emit(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS, I64, I64, I64]), name)
        with writing(function):
            words = (Pointer(function.args[0], I64)[index] for index in count())
            arguments = {name: _decode(words, *kind) for name, kind in self._parameters.items()}
            self.generate(Task(*map(Value, function.args[1:])), **arguments)

    def encode(self, arguments: Mapping[str, Argument]) -> list[int]:
        """Turn arguments into words. An array stands for its address, and must stay alive."""
        assert arguments.keys() == self._parameters.keys(), (arguments.keys(), self._parameters)
        kinds = self._parameters.items()
        return [word for name, kind in kinds for word in _encode(arguments[name], *kind)]


def _encode(argument: Argument, kind: type, element: ir.Type) -> list[int]:
    """Return one word, or for a `Strided` array two: its address and its stride."""
    length = 2 if kind is Strided else 1
    if isinstance(argument, np.ndarray):
        return [argument.ctypes.data, argument.strides[0] // argument.itemsize][:length]
    if argument is None:
        return [0] * length
    if kind is Value and element is F32:
        return [int.from_bytes(struct.pack("<f", argument), "little")]
    assert kind is not Strided
    return [int(argument)]


def _decode(words: Iterator[Value], kind: type, element: ir.Type) -> Value | Pointer | Strided:
    if kind is Value:
        return next(words).to(I32).view(F32) if element is F32 else next(words)
    pointer = Pointer.at(next(words), element)
    return Strided(pointer, next(words)) if kind is Strided else pointer
