"""Runs untrusted Jinja: no way out to Python, no changes to its inputs, and no endless work."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_REPEAT = 1 << 20
_MOST_BITS = 1 << 12
# What Jinja calls the code that it compiles from a string.
_TEMPLATE_FILENAME = "<template>"


class Sandbox(ImmutableSandboxedEnvironment):
    """One operator can build a value of any size in a step that no clock can interrupt."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MOST_BITS:
                raise OverflowError("it computes too large a number")
        for items, times in ((left, right), (right, left)):
            repeats = isinstance(items, str | list | tuple) and isinstance(times, int)
            if repeats and len(items) * times > _LONGEST_REPEAT:
                raise OverflowError("it repeats something too many times")
        return super().call_binop(context, operator, left, right)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt templates on this thread. Jinja has no hook in its loops, so we trace them."""
    deadline, previous = time.monotonic() + seconds, sys.gettrace()

    def trace(frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if frame.f_code.co_filename != _TEMPLATE_FILENAME:
            return None
        if time.monotonic() > deadline:
            raise TimeoutError(f"it ran for more than {seconds:g} seconds")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
