"""What a request asks of the sampler."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal, NoReturn

from outrider.api.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
_MAX_COUNT = 2**63 - 1


class _UnsetInt(int):
    """A field's default, which its type tells apart from the same number given on purpose."""


class _UnsetFloat(float):
    """The same, for the fields that are floats."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop.

    For a field that is left out, the model's generation config goes before the default here.

    Attributes:
        max_tokens: The longest reply. By default, it may run to the end of the context.
        min_tokens: End tokens and stop strings cannot end a reply shorter than this.
        temperature: 0 is greedy. It applies before the three cut-offs.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        top_p: Of those, keep the fewest whose probabilities add up to this.
        min_p: Drop tokens less likely than this share of the likeliest.
        presence_penalty: Taken from the logit of each token that the reply holds.
        frequency_penalty: The same, once for each time that the reply holds it.
        repetition_penalty: Scales down the logits of tokens in the prompt or the reply.
        logit_bias: Added to the logits of these token ids.
        stop: The reply ends before the first of these strings.
        stop_token_ids: The reply ends at any of these, as at the model's own end tokens.
        ignore_eos: The model's own end tokens end nothing.
        seed: Fixes the reply. None draws a fresh seed.
        logprobs: Report each token's log-probability, with this many alternatives.
        speculation: "off" decodes this request plainly. The reply is the same either way.
        prediction: Text that much of the reply is expected to repeat, such as a file that is being
            edited. It is one more source of drafts, and never changes the reply.
        cache_salt: The prefix cache and lookup reuse only what had the same salt.
    """

    max_tokens: int | None = None
    min_tokens: int = _UnsetInt(0)
    temperature: float = _UnsetFloat(1)
    top_k: int = _UnsetInt(0)
    top_p: float = _UnsetFloat(1)
    min_p: float = _UnsetFloat(0)
    presence_penalty: float = _UnsetFloat(0)
    frequency_penalty: float = _UnsetFloat(0)
    repetition_penalty: float = _UnsetFloat(1)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    speculation: Literal["auto", "off"] = "auto"
    prediction: str | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        if self.speculation not in ("auto", "off"):
            _refuse("speculation", '"auto" or "off"', self.speculation)
        if not isinstance(self.prediction, str | None):
            _refuse("prediction", "text", self.prediction)
        salt = self.cache_salt
        if not (salt is None or (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH)):
            _refuse("cache_salt", f"a string of at most {MAX_SALT_LENGTH} characters", salt)
        if not isinstance(self.logit_bias, Mapping):
            _refuse("logit_bias", "a mapping from token ids to numbers", self.logit_bias)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100)
        # Copies, because the engine reads these on another thread while the caller goes on.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        object.__setattr__(self, "stop_token_ids", _listed("stop_token_ids", self.stop_token_ids))
        object.__setattr__(self, "stop", _stop_strings(self.stop))

    def _check_numbers(self) -> None:
        if self.max_tokens is not None:
            check_whole("max_tokens", self.max_tokens, 1)
        if self.seed is not None:
            check_whole("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            check_whole("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        check_whole("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _refuse(
                "min_tokens", f"at most max_tokens, which is {self.max_tokens}", self.min_tokens
            )
        check_whole("top_k", self.top_k, -1)
        _check_range("temperature", self.temperature, 0, 100)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the fields that were not left to their defaults."""
    unset = _UnsetInt | _UnsetFloat | None
    return {name: value for name, value in vars(params).items() if not isinstance(value, unset)}


def with_plain_numbers(params: SamplingParams) -> SamplingParams:
    """NumPy would widen a float32 array that meets a subclass of float."""
    unset = _UnsetInt | _UnsetFloat
    plain: dict[str, Any] = {k: v.real for k, v in vars(params).items() if isinstance(v, unset)}
    return replace(params, **plain)


def _stop_strings(stop: str | Sequence[str] | None) -> tuple[object, ...]:
    strings = (stop,) if isinstance(stop, str) else _listed("stop", stop)
    if len(strings) > MAX_STOP_STRINGS:
        _refuse("stop", f"at most {MAX_STOP_STRINGS} strings", len(strings))
    for string in strings:
        if not isinstance(string, str) or len(string) > MAX_STOP_LENGTH:
            _refuse("stop", f"strings of at most {MAX_STOP_LENGTH} characters", string)
    return tuple(string for string in strings if string)


def _listed(name: str, values: Sequence[object] | None) -> tuple[object, ...]:
    try:
        return () if values is None else tuple(values)
    except TypeError:
        _refuse(name, "a list", values)


def check_whole(name: str, value: object, low: int, high: int = _MAX_COUNT) -> None:
    if not (isinstance(value, Integral) and low <= int(value) <= high):
        bounds = f"of at least {low}" if high == _MAX_COUNT else f"from {low} to {high}"
        _refuse(name, f"a whole number {bounds}", value)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not (isinstance(value, Real) and low <= value <= high):  # NaN fails both comparisons
        _refuse(name, f"a number from {low} to {high}", value)


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    raise RequestError(f"{name} must be {expected}, not {reprlib.repr(value)}", param=name)
