"""The sampling fields of OpenAI, vLLM and llama.cpp, which every dialect takes."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, StrictInt

from outrider.api.errors import RequestError
from outrider.api.params import (
    LLAMA_CPP_FIELDS,
    MAX_BREAKERS,
    MAX_CHOICES,
    MAX_LOGPROBS,
    MAX_WORD_LENGTH,
    MAX_WORDS,
)
from outrider.api.sampling_settings import resolve
from outrider.frontend.defaults import merge_settings
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.server.dialects.adapters import AdapterScale, scales_of
from outrider.server.dialects.base import Defaults, GenerationBody, first_given
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.structure import StructureFields

MAX_REPLIES = 1024
_NO_LIMIT = -1
_INTEGER = re.compile(r"\s*[-+]?[0-9]+\s*")
_PASSED_THROUGH = {
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repeat_last_n",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "speculation",
    "cache_salt",
    "allowed_token_ids",
    "bad_words",
    "include_stop_str_in_output",
    "skip_special_tokens",
    *LLAMA_CPP_FIELDS,
}


def _checked_limit(limit: int) -> int:
    if limit < _NO_LIMIT:
        raise ValueError(f"must be at least 0, or {_NO_LIMIT} for no limit")
    return limit


def _unpacked(breakers: object) -> object:
    """Read a list in JSON text, as SillyTavern sends it to some servers."""
    if isinstance(breakers, str) and len(breakers) <= MAX_BREAKERS * MAX_WORD_LENGTH:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(breakers)
    return breakers


TokenLimit = Annotated[int, AfterValidator(_checked_limit)]
ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Word = Annotated[str, Field(max_length=MAX_WORD_LENGTH)]
Bias = StrictBool | float


class TextPart(RequestModel):
    type: Literal["text"] = "text"
    text: str


class Prediction(RequestModel):
    type: Literal["content"] = "content"
    content: str | ListOf[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class SamplingBody(GenerationBody, StructureFields):
    # What applies where neither the request nor the model says.
    fallbacks: ClassVar[Defaults] = {}
    random_seeds: ClassVar[tuple[int, ...]] = (-1,)

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    samplers: Word | ListOf[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: TokenLimit | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: Annotated[ListOf[str] | str, BeforeValidator(_unpacked)] | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    logit_bias: (
        Annotated[dict[Word, Bias], Field(fail_fast=True)]
        | ListOf[tuple[StrictInt | Word, Bias]]
        | None
    ) = None
    allowed_token_ids: Annotated[ListOf[int], Field(min_length=1)] | None = None
    bad_words: Annotated[ListOf[Word], Field(max_length=MAX_WORDS)] | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: TokenLimit | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    speculation: Literal["auto", "off"] | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None
    return_progress: bool | None = None
    lora: ListOf[AdapterScale] | None = None

    def _request(
        self,
        prompts: Sequence[AnyPrompt],
        defaults: Defaults,
        *,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        choices: int = 1,
        best: int | None = None,
        **options: Any,
    ) -> GenerateRequest:
        limit = first_given(self.max_completion_tokens, self.max_tokens, self.n_predict)
        given: dict[str, Any] = self.model_dump(include=_PASSED_THROUGH, exclude_none=True) | {
            "max_tokens": limit,
            "repetition_penalty": first_given(self.repetition_penalty, self.repeat_penalty),
            "samplers": self.samplers or None,
            "n": choices,
            "logprobs": logprobs,
            "prompt_logprobs": prompt_logprobs,
            "prediction": self.prediction and self.prediction.text,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if limit in (_NO_LIMIT, 0):
            given["max_tokens"] = None
        if self.seed in self.random_seeds:
            given["seed"] = None
        params, all_options = resolve(
            merge_settings(merge_settings(self.fallbacks, defaults), given),
            prompt_only=limit == 0,
            reuse_prefix=self.cache_prompt is not False,
            report_progress=bool(self.stream and self.return_progress),
            adapters=scales_of(self.lora) if self.lora else None,
            **options,
        )
        param, structure = self.chosen_structure()
        if not prompts:
            raise RequestError("the prompt is empty", "prompt")
        if (replies := len(prompts) * all_options.choices) > MAX_REPLIES:
            message = f"prompts times n is {replies}, and the limit is {MAX_REPLIES}"
            raise RequestError(message, "n" if all_options.choices > 1 else "prompt")
        return GenerateRequest(
            prompts=prompts,
            params=params,
            options=all_options,
            best=best,
            structure=structure,
            structure_param=param,
            biases=self._biases(),
            add_special_tokens=self.add_special_tokens,
            keep_last=self.truncate_prompt_tokens,
        )

    def _biases(self) -> dict[int | str, Any]:
        """Read `logit_bias`. llama.cpp also takes texts for ids, and `false` (here None) to ban."""
        given = self.logit_bias or []
        pairs = (
            [(_id_or_text(k), v) for k, v in given.items()] if isinstance(given, dict) else given
        )
        biases = {key: None if value is False else value for key, value in pairs}
        if sum(isinstance(key, str) for key in biases) > MAX_WORDS:
            raise RequestError(f"logit_bias is over the limit of {MAX_WORDS} texts", "logit_bias")
        return biases


def _id_or_text(key: str) -> int | str:
    """Read an object's key, which is text in JSON even where it means a token's id."""
    return int(key) if _INTEGER.fullmatch(key) else key
