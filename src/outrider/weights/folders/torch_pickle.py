"""Reads the pickles that `torch.save` writes, as plain data and descriptions of tensors.

Python's own unpickler sizes its memo and buffers by numbers in the file, and hashes keys of any
depth, so limiting its globals is not enough. This one imports and calls nothing that a file names.
"""

import math
import pickletools
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from typing import IO, Any

from outrider.weights.folders.entry import are_sizes


@dataclass(frozen=True)
class _StorageType:
    dtype: str
    item_bytes: int


_MAX_TEXT_LENGTH = 4096  # With longer keys, comparing them again and again could take hours.
_MAX_OPCODES = 3_000_000  # a tensor and its module's `_metadata` take about 40
_STORAGE_TYPES = {
    "torch.FloatStorage": _StorageType("F32", 4),
    "torch.HalfStorage": _StorageType("F16", 2),
    "torch.BFloat16Storage": _StorageType("BF16", 2),
    "torch.DoubleStorage": _StorageType("F64", 8),
    "torch.LongStorage": _StorageType("I64", 8),
    "torch.IntStorage": _StorageType("I32", 4),
    "torch.ShortStorage": _StorageType("I16", 2),
    "torch.CharStorage": _StorageType("I8", 1),
    "torch.ByteStorage": _StorageType("U8", 1),
    "torch.BoolStorage": _StorageType("BOOL", 1),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}


class ForbiddenGlobalError(Exception):
    """The pickle names a class or a function that a plain tensor does not need."""


class _Builder(Enum):
    DICT = "collections.OrderedDict"
    TENSOR = "torch._utils._rebuild_tensor_v2"
    PARAMETER = "torch._utils._rebuild_parameter"


@dataclass(frozen=True, slots=True)
class Storage:
    key: str
    dtype: str
    item_bytes: int
    count: int

    @property
    def size(self) -> int:
        return self.count * self.item_bytes


@dataclass(frozen=True, slots=True)
class TensorView:
    """A tensor within a storage. Its offset and strides count items, and not bytes."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def unpickle(stream: IO[bytes]) -> object:
    """Read the stream's next pickle. Raise `ValueError` for damage, or `ForbiddenGlobalError`."""
    unpickler = _Unpickler()
    try:
        for opcode, argument, _ in islice(pickletools.genops(stream), _MAX_OPCODES):
            if opcode.name == "STOP":
                return unpickler.stack.pop()
            unpickler.run(opcode.name, argument)
    except LookupError:
        raise ValueError("its pickle refers to a value that is not there") from None
    raise ValueError(f"its pickle has more than {_MAX_OPCODES:,} instructions")


class _Unpickler:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, object] = {}

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                if isinstance(argument, str) and len(argument) > _MAX_TEXT_LENGTH:
                    raise ValueError(f"its pickle has a name of {len(argument):,} characters")
                stack.append(argument)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(opcode[5:]) if opcode[5:] else None)))
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode == "EMPTY_DICT" else [])
            case "SETITEM" | "SETITEMS":
                items = self._pop(2 if opcode == "SETITEM" else None)
                _set_items(stack[-1], items)
            case "APPEND" | "APPENDS":
                items = self._pop(1 if opcode == "APPEND" else None)
                if not isinstance(stack[-1], list):
                    raise ValueError("its pickle appends to something other than a list")
                stack[-1].extend(items)
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(*self._pop(2)))
            case "BINPERSID":
                stack.append(_storage(stack.pop()))
            case "REDUCE":
                stack.append(_build(*self._pop(2)))
            case "BUILD":  # sets attributes, such as a state dict's `_metadata`
                stack.pop()
            case "PROTO" | "FRAME":
                pass
            case _:
                raise ValueError(f"its pickle uses {opcode}, which tensors have no need of")

    def _pop(self, count: int | None) -> list[Any]:
        """Pop the top `count` values, or with None all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values


def _set_items(target: object, items: list[Any]) -> None:
    keys, values = items[::2], items[1::2]
    if not isinstance(target, dict) or not all(isinstance(key, str) for key in keys):
        raise ValueError("it holds something other than a dictionary of named tensors")
    target.update(zip(keys, values, strict=True))


def _global(module: object, name: object) -> object:
    if not isinstance(module, str) or not isinstance(name, str):
        raise ValueError("its pickle names a global with something other than text")
    path = f"{module}.{name}"
    try:
        return _STORAGE_TYPES.get(path) or _Builder(path)
    except ValueError:
        raise ForbiddenGlobalError(path[:200]) from None


def _storage(identity: object) -> Storage:
    match identity:
        case ("storage", _StorageType(dtype, item_bytes), str(key), _, int(count), *view):
            if are_sizes([count]) and view in ([], [None]):  # the stream format adds a None
                return Storage(key, dtype, item_bytes, count)
    raise ValueError("its pickle describes a storage wrongly")


def _build(builder: object, arguments: Any) -> object:
    match builder, arguments:
        case _Builder.DICT, ():
            return {}
        case _Builder.PARAMETER, (TensorView() as view, _, _):
            return view
        # A seventh argument would mark a view whose values are to be negated.
        case _Builder.TENSOR, (Storage() as storage, offset, shape, strides, _, _):
            if all(map(are_sizes, ([offset], shape, strides))) and len(shape) == len(strides):
                view = TensorView(storage, offset, tuple(shape), tuple(strides))
                if 0 in shape or max(offset + view.span, math.prod(shape)) <= storage.count:
                    return view
            raise ValueError("a tensor does not fit in its storage")
    raise ValueError("its pickle builds something other than a tensor")
