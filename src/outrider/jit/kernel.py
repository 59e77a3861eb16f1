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
from typing import Annotated, Any, get_args

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from outrider.jit.emitter import ADDRESS, F32, I8, I32, I64, VOID, writing
from outrider.jit.flow import loop
from outrider.jit.memory import Pointer
from outrider.jit.values import Value

Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
Bytes = Annotated[Pointer, I8]
Ints = Annotated[Pointer, I64]
Floats = Annotated[Pointer, F32]

Argument = int | float | NDArray[Any]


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
    # It takes microseconds, so Python is to call it directly: see `Library.builtin`.
    builtin: bool = False

    @cached_property
    def _parameters(self) -> dict[str, tuple[Any, ...]]:
        parameters = inspect.signature(self.generate).parameters.values()
        return {p.name: get_args(p.annotation) for p in parameters if p.kind is p.KEYWORD_ONLY}

    def emit(self, module: ir.Module, name: str) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, [ADDRESS, I64, I64, I64]), name)
        with writing(function):
            words = Pointer(function.args[0], I64)
            arguments = {
                name: _decode(words[index], *annotation)
                for index, (name, annotation) in enumerate(self._parameters.items())
            }
            self.generate(Task(*map(Value, function.args[1:])), **arguments)

    def encode(self, arguments: Mapping[str, Argument]) -> list[int]:
        """One word for each argument. An array stands for its address, and must stay alive."""
        assert arguments.keys() == self._parameters.keys(), (arguments.keys(), self._parameters)
        return [_encode(arguments[name], *kind) for name, kind in self._parameters.items()]


def _encode(argument: Argument, kind: type, element: ir.Type) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if kind is Value and element is F32:
        return int.from_bytes(struct.pack("<f", argument), "little")
    return int(argument)


def _decode(word: Value, kind: type, element: ir.Type) -> Value | Pointer:
    if kind is Pointer:
        return Pointer.at(word, element)
    return word.to(I32).view(F32) if element is F32 else word
