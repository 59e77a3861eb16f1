"""Defines and checks the sampling parameters of a request."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.api.errors import RequestError, check_choice, check_count, check_number, refuse

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


class _UnsetInt(int):
    """Marks a field's default, to tell it from the same number given on purpose."""


class _UnsetFloat(float):
    """Marks a float field's default, to tell it from the same number given on purpose."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Says how a request samples its tokens, and when it stops.

    A field that you leave out takes its value from the model's generation config, if that has one,
    and otherwise the default here. An invalid value raises `RequestError`.

    Attributes:
        max_tokens: The most tokens to generate. By default, only the context length limits them.
        min_tokens: Stop tokens and stop strings cannot end the reply before this many tokens.
        temperature: 0 is greedy. It is applied before `top_k`, `top_p` and `min_p`.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        top_p: Of those, keep the fewest whose probabilities add up to this.
        min_p: Drop tokens less likely than this fraction of the likeliest.
        presence_penalty: Subtracted from the logit of each token that is already in the reply.
        frequency_penalty: Subtracted once for each time that the token is in the reply.
        repetition_penalty: Above 1, lowers the logits of tokens in the prompt or the reply.
        logit_bias: Added to the logits of these token ids.
        stop: The reply ends before the first of these strings.
        stop_token_ids: The reply ends at any of these, as it does at the model's EOS tokens.
        ignore_eos: Keep generating after the model's EOS tokens.
        seed: Makes the reply repeatable. None picks a random seed.
        logprobs: Report each token's log-probability, with this many alternatives.
        speculation: "off" turns off speculative decoding. The reply is the same either way.
        prediction: Text that the reply is expected to repeat in large part, such as a file that is
            being edited. It only supplies draft tokens, and never changes the reply.
        cache_salt: Requests share the prefix cache and n-gram lookup only if this is the same.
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
        check_choice("speculation", self.speculation, ("auto", "off"), RequestError)
        if not isinstance(self.prediction, str | None):
            refuse("prediction", "text", self.prediction, RequestError)
        if self.cache_salt is not None:
            _check_text("cache_salt", self.cache_salt, MAX_SALT_LENGTH)
        if not isinstance(self.logit_bias, Mapping):
            refuse("logit_bias", "a map from token ids to numbers", self.logit_bias, RequestError)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100, RequestError)
        # These are copied, since the engine reads them on another thread while the caller goes on.
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        object.__setattr__(self, "stop_token_ids", _listed("stop_token_ids", self.stop_token_ids))
        object.__setattr__(self, "stop", _stop_strings(self.stop))

    def _check_numbers(self) -> None:
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens, 1, error=RequestError)
        if self.seed is not None:
            check_count("seed", self.seed, -(2**63), 2**64 - 1, RequestError)
        if self.logprobs is not None:
            check_count("logprobs", self.logprobs, 0, MAX_LOGPROBS, RequestError)
        check_count("min_tokens", self.min_tokens, 0, error=RequestError)
        if (most := self.max_tokens) and self.min_tokens > most:
            refuse("min_tokens", f"at most max_tokens ({most})", self.min_tokens, RequestError)
        check_count("top_k", self.top_k, -1, error=RequestError)
        for name, (low, high) in _NUMBER_RANGES.items():
            check_number(name, getattr(self, name), low, high, RequestError)


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the fields that were not left to their defaults."""
    unset = _UnsetInt | _UnsetFloat | None
    return {name: value for name, value in vars(params).items() if not isinstance(value, unset)}


def with_changes(params: SamplingParams, **changes: Any) -> SamplingParams:
    """Copy checked parameters with changes that are known to be valid, and check nothing again."""
    changed = copy(params)
    vars(changed).update(changes)
    return changed


def with_plain_numbers(params: SamplingParams) -> SamplingParams:
    """Unmark the defaults, since NumPy would widen a float32 array that meets a float subclass."""
    unset = _UnsetInt | _UnsetFloat
    plain = {name: value.real for name, value in vars(params).items() if isinstance(value, unset)}
    return with_changes(params, **plain)


def _stop_strings(stop: str | Sequence[str] | None) -> tuple[object, ...]:
    strings = (stop,) if isinstance(stop, str) else _listed("stop", stop)
    if len(strings) > MAX_STOP_STRINGS:
        refuse("stop", f"at most {MAX_STOP_STRINGS} strings", len(strings), RequestError)
    for string in strings:
        _check_text("stop", string, MAX_STOP_LENGTH)
    return tuple(string for string in strings if string)


def _check_text(name: str, value: object, longest: int) -> None:
    if not isinstance(value, str) or len(value) > longest:
        refuse(name, f"text of at most {longest} characters", value, RequestError)


def _listed(name: str, values: Sequence[object] | None) -> tuple[object, ...]:
    try:
        return () if values is None else tuple(values)
    except TypeError:
        refuse(name, "a list", values, RequestError)
