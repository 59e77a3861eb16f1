"""Defines and checks the sampling parameters of a request."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from outrider.api.errors import RequestError, check_choice, check_count, check_number, refuse
from outrider.api.structured_outputs import StructuredOutputsParams

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 1024
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_CHOICES = 128
MAX_WORDS, MAX_WORD_LENGTH = 1024, 256
# As in llama.cpp, only this much of a sequence breaker counts.
MAX_BREAKERS, MAX_BREAKER_BYTES = 256, 40
_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "typical_p": (0, 1),
    "top_n_sigma": (-1, 100),
    "xtc_probability": (0, 1),
    "xtc_threshold": (0, 1),
    "dry_multiplier": (0, 100),
    "dry_base": (0, 100),
    "mirostat_tau": (0, 100),
    "mirostat_eta": (0, 100),
}


class _UnsetInt(int):
    """Marks a field's default, to tell it from the same number given on purpose."""


class _UnsetFloat(float):
    """Marks a float field's default, to tell it from the same number given on purpose."""


class _UnsetTexts(tuple[str, ...]):
    """Marks the default of a list of texts."""


_UNSET = (_UnsetInt, _UnsetFloat, _UnsetTexts, type(None))


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Says how a request samples its tokens, and when it stops.

    A field that you leave out takes its value from the model's generation config, if that has one,
    and otherwise the default here. An invalid value raises `RequestError`.

    Attributes:
        n: How many replies to sample for each prompt. They are a completion's `outputs`.
        max_tokens: The most tokens to generate. By default, only the context length limits them.
        min_tokens: Stop tokens and stop strings cannot end the reply before this many tokens.
        temperature: 0 is greedy. It is applied before `top_k`, `top_p` and `min_p`.
        top_k: Keep this many of the likeliest tokens; 0 or -1 keeps all.
        top_p: Of those, keep the fewest whose probabilities add up to this.
        min_p: Drop tokens less likely than this fraction of the likeliest.
        presence_penalty: Subtracted from the logit of each token that is already in the reply.
        frequency_penalty: Subtracted once for each time that the token is in the reply.
        repetition_penalty: Above 1, lowers the logits of tokens in the prompt or the reply.
        typical_p: Keep the tokens whose surprise is nearest the entropy, up to this probability.
        top_n_sigma: Above 0, drop logits more than this many standard deviations below the best.
        xtc_probability: The chance that the tokens above `xtc_threshold` go, but the least likely.
        dry_multiplier: Penalizes a token that would extend a repetition of `dry_allowed_length`
            tokens, and `dry_base` times more for each further one. Repetitions lie within the last
            `dry_penalty_last_n` tokens, or -1 for all, and end at `dry_sequence_breakers`.
        mirostat: 1 or 2 turns on that version, in place of all samplers but the temperature. It
            steers the surprise towards `mirostat_tau` bits, at the learning rate `mirostat_eta`.
        logit_bias: Added to the logits of these token ids.
        allowed_token_ids: If given, no other token is sampled.
        bad_words: None of these is generated.
        structured_outputs: A schema, regex, list of choices or grammar that the reply must fit.
        stop: The reply ends before the first of these strings.
        stop_token_ids: The reply ends at any of these, as it does at the model's EOS tokens.
        include_stop_str_in_output: The text ends with the stop string, and not before it.
        skip_special_tokens: The text leaves out special tokens.
        ignore_eos: Keep generating after the model's EOS tokens.
        seed: Makes the reply repeatable. None picks a random seed.
        logprobs: Report each token's log-probability, with this many alternatives.
        prompt_logprobs: The same for the prompt's tokens.
        speculation: "off" turns off speculative decoding. The reply is the same either way.
        prediction: Text that the reply is expected to repeat in large part, such as a file that is
            being edited. It only supplies draft tokens, and never changes the reply.
        cache_salt: Requests share the prefix cache and n-gram lookup only if this is the same.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = _UnsetInt(0)
    temperature: float = _UnsetFloat(1)
    top_k: int = _UnsetInt(0)
    top_p: float = _UnsetFloat(1)
    min_p: float = _UnsetFloat(0)
    presence_penalty: float = _UnsetFloat(0)
    frequency_penalty: float = _UnsetFloat(0)
    repetition_penalty: float = _UnsetFloat(1)
    typical_p: float = _UnsetFloat(1)
    top_n_sigma: float = _UnsetFloat(-1)
    xtc_probability: float = _UnsetFloat(0)
    xtc_threshold: float = _UnsetFloat(0.1)
    dry_multiplier: float = _UnsetFloat(0)
    dry_base: float = _UnsetFloat(1.75)
    dry_allowed_length: int = _UnsetInt(2)
    dry_penalty_last_n: int = _UnsetInt(64)
    dry_sequence_breakers: Sequence[str] = _UnsetTexts(["\n", ":", '"', "*"])
    mirostat: int = _UnsetInt(0)
    mirostat_tau: float = _UnsetFloat(5)
    mirostat_eta: float = _UnsetFloat(0.1)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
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
        if self.logit_bias is None:  # as in vLLM
            vars(self)["logit_bias"] = {}
        if not isinstance(self.logit_bias, Mapping):
            refuse("logit_bias", "a map from token ids to numbers", self.logit_bias, RequestError)
        for bias in self.logit_bias.values():
            check_number("logit_bias", bias, -100, 100, RequestError)
        if not isinstance(structure := self.structured_outputs, StructuredOutputsParams | None):
            refuse("structured_outputs", "a StructuredOutputsParams", structure, RequestError)
        self._copy_collections()

    def _copy_collections(self) -> None:
        """Copy them, since the engine reads them on another thread while the caller goes on."""
        own = vars(self)
        own["logit_bias"] = dict(self.logit_bias)
        own["stop_token_ids"] = _listed("stop_token_ids", self.stop_token_ids)
        own["stop"] = _texts("stop", self.stop, MAX_STOP_STRINGS, MAX_STOP_LENGTH)
        if self.allowed_token_ids is not None:
            own["allowed_token_ids"] = _listed("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                refuse("allowed_token_ids", "at least one token id", [], RequestError)
        for name, most in (("bad_words", MAX_WORDS), ("dry_sequence_breakers", MAX_BREAKERS)):
            if not isinstance(own[name], _UNSET):
                own[name] = _texts(name, own[name], most, MAX_WORD_LENGTH)

    def _check_numbers(self) -> None:
        if self.max_tokens is not None:
            check_count("max_tokens", self.max_tokens, 1, error=RequestError)
        if self.seed is not None:
            check_count("seed", self.seed, -(2**63), 2**64 - 1, RequestError)
        for name in ("logprobs", "prompt_logprobs"):
            if (alternatives := getattr(self, name)) is not None:
                check_count(name, alternatives, 0, MAX_LOGPROBS, RequestError)
        check_count("n", self.n, 1, MAX_CHOICES, RequestError)
        check_count("mirostat", self.mirostat, 0, 2, RequestError)
        check_count("dry_allowed_length", self.dry_allowed_length, 0, error=RequestError)
        check_count("dry_penalty_last_n", self.dry_penalty_last_n, -1, error=RequestError)
        check_count("min_tokens", self.min_tokens, 0, error=RequestError)
        if (most := self.max_tokens) and self.min_tokens > most:
            refuse("min_tokens", f"at most max_tokens ({most})", self.min_tokens, RequestError)
        check_count("top_k", self.top_k, -1, error=RequestError)
        for name, (low, high) in _NUMBER_RANGES.items():
            check_number(name, getattr(self, name), low, high, RequestError)


# The settings of the samplers that llama.cpp has and vLLM lacks.
LLAMA_CPP_FIELDS = tuple(
    each.name
    for each in fields(SamplingParams)
    if each.name.startswith(("typical", "top_n_sigma", "xtc", "dry", "mirostat"))
)


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """Return the fields that were not left to their defaults."""
    return {name: value for name, value in vars(params).items() if not isinstance(value, _UNSET)}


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


def _texts(
    name: str, given: str | Sequence[str] | None, most: int, longest: int
) -> tuple[object, ...]:
    strings = (given,) if isinstance(given, str) else _listed(name, given)
    if len(strings) > most:
        refuse(name, f"at most {most} strings", len(strings), RequestError)
    for string in strings:
        _check_text(name, string, longest)
    return tuple(string for string in strings if string)


def _check_text(name: str, value: object, longest: int) -> None:
    if not isinstance(value, str) or len(value) > longest:
        refuse(name, f"text of at most {longest} characters", value, RequestError)


def _listed(name: str, values: Sequence[object] | None) -> tuple[object, ...]:
    try:
        return () if values is None else tuple(values)
    except TypeError:
        refuse(name, "a list", values, RequestError)
