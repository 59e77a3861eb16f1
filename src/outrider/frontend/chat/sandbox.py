"""Runs untrusted Jinja: no way out to Python, no changes to its inputs, and no endless work."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_LONGEST_REPEAT = 1 << 20
_LONGEST_VALUE = 1 << 24
_MOST_BITS = 1 << 12
_FILTERS_THAT_TAKE_A_SIZE = ("batch", "center", "indent", "round", "slice")
_PADDING_METHODS = {"center", "expandtabs", "ljust", "rjust", "zfill"}
# What Jinja calls the code that it compiles from a string.
_TEMPLATE_FILENAME = "<template>"


class _Generator(CodeGenerator):
    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:  # noqa: N802 (Jinja's name)
        """`~` is no operator to Jinja, and so has no hook."""
        self.write("environment.bounded(")
        super().visit_Concat(node, frame)
        self.write(")")


class Sandbox(ImmutableSandboxedEnvironment):
    """Also bounds sizes, since one operation can build any value, and no clock interrupts it."""

    code_generator_class = _Generator
    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        del self.globals["lipsum"]  # it loops in Jinja's own code, where the clock is not checked
        for name in _FILTERS_THAT_TAKE_A_SIZE:
            self.filters[name] = with_small_numbers(self.filters[name])

    @staticmethod
    def bounded(value: Any) -> Any:
        if isinstance(value, str | list | tuple) and len(value) > _LONGEST_VALUE:
            raise OverflowError("it builds too large a value")
        return value

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A namespace holds only what has passed the checks already. Some templates read one for
        each pair of messages, and checking again would use up their time.
        """
        if type(obj) is Namespace and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        if getattr(function, "__name__", None) in _PADDING_METHODS:
            function = with_small_numbers(function)
        return self.bounded(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            return self.bounded(left + right)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MOST_BITS:
                raise OverflowError("it computes too large a number")
        for items, times in ((left, right), (right, left)):
            repeats = isinstance(items, str | list | tuple) and isinstance(times, int)
            if repeats and len(items) * times > _LONGEST_REPEAT:
                raise OverflowError("it repeats something too many times")
        return super().call_binop(context, operator, left, right)


def with_small_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        if any(
            isinstance(n, int) and abs(n) > _LONGEST_REPEAT for n in (*arguments, *named.values())
        ):
            raise OverflowError("it asks for too large a size")
        return function(*arguments, **named)

    return checked


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Bound templates' processor time on this thread. Jinja's loops have no hook, so we trace."""
    deadline, previous = time.monotonic() + seconds, sys.gettrace()
    budget = time.thread_time() + seconds

    def trace(frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if frame.f_code.co_filename != _TEMPLATE_FILENAME:
            return None
        if time.monotonic() > deadline and time.thread_time() > budget:  # the cheap clock first
            raise TimeoutError(f"it ran for more than {seconds:.2g} seconds")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
