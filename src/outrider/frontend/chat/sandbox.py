"""Runs untrusted Jinja with no access to Python, immutable inputs, and bounded time and size."""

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

_MAX_REPEAT = 1 << 20
_MAX_LENGTH = 1 << 24
_MAX_BITS = 1 << 12
_FILTERS_THAT_TAKE_A_SIZE = ("batch", "center", "indent", "round", "slice")
_PADDING_METHODS = {"center", "expandtabs", "ljust", "rjust", "zfill"}
# What Jinja calls the code that it compiles from a string.
_TEMPLATE_FILENAME = "<template>"


class _BoundedCodeGenerator(CodeGenerator):
    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:  # noqa: N802 (Jinja's name)
        """Bound the result of `~`, which Jinja's operator hook does not see."""
        self.write("environment.bounded(")
        super().visit_Concat(node, frame)
        self.write(")")


class Sandbox(ImmutableSandboxedEnvironment):
    """Adds size limits to Jinja's sandbox, since no time limit can interrupt one huge operation."""

    code_generator_class = _BoundedCodeGenerator
    intercepted_binops = frozenset({"+", "*", "**"})

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        del self.globals["lipsum"]  # It loops in Jinja's own code, where time is not checked.
        for name in _FILTERS_THAT_TAKE_A_SIZE:
            self.filters[name] = with_small_numbers(self.filters[name])

    @staticmethod
    def bounded(value: Any) -> Any:
        if isinstance(value, str | list | tuple) and len(value) > _MAX_LENGTH:
            raise OverflowError("it builds too large a value")
        return value

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Read a namespace's attributes unchecked, since its values have passed the checks already.

        Some templates read one for each pair of messages, and the checks would use up their time.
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
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise OverflowError("it computes too large a number")
        for items, times in ((left, right), (right, left)):
            repeats = isinstance(items, str | list | tuple) and isinstance(times, int)
            if repeats and len(items) * times > _MAX_REPEAT:
                raise OverflowError("it repeats something too many times")
        return super().call_binop(context, operator, left, right)


def with_small_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that it refuses integer arguments that would build a huge value."""

    @functools.wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        if any(isinstance(n, int) and abs(n) > _MAX_REPEAT for n in (*arguments, *named.values())):
            raise OverflowError("it asks for too large a size")
        return function(*arguments, **named)

    return checked


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Limit templates' CPU time on this thread, by tracing since Jinja's loops have no hook."""
    deadline, previous = time.monotonic() + seconds, sys.gettrace()
    budget = time.thread_time() + seconds

    def trace(frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if frame.f_code.co_filename != _TEMPLATE_FILENAME:
            return None
        if time.monotonic() > deadline and time.thread_time() > budget:  # The cheap clock first.
            raise TimeoutError(f"it ran for more than {seconds:.2g} seconds")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
