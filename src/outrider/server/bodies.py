"""The bodies of OpenAI requests, and their translation to sampling parameters."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from outrider.core.errors import RequestError
from outrider.core.params import MAX_LOGPROBS, SamplingParams

# Fields that would change the reply but are not implemented, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "echo": (False,),
    "suffix": ("",),
    "prompt_logprobs": (),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "grammar": ("",),
    "json_schema": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "typical_p": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "n_probs": (0,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
}
_NO_LIMIT = -1
_RANDOM_SEED = -1
_PASSED_THROUGH = {
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "speculation",
    "cache_salt",
}

# Stop at a list's first bad item: describing millions of them takes gigabytes.
Item = TypeVar("Item")
ListOf = Annotated[list[Item], Field(fail_fast=True)]


def _checked_limit(limit: int) -> int:
    if limit < 1 and limit != _NO_LIMIT:
        raise ValueError(f"must be at least 1, or {_NO_LIMIT} for no limit")
    return limit


TokenLimit = Annotated[int, AfterValidator(_checked_limit)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextPart(BaseModel):
    type: Literal["text"] = "text"
    text: str


class Prediction(BaseModel):
    type: Literal["content"] = "content"
    content: str | ListOf[TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class GenerationBody(BaseModel):
    """What both routes share. A null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    seed: int | None = None
    speculation: Literal["auto", "off"] | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _params(self, default_max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported; leave it out", name)
        limit = _first(
            self.max_completion_tokens, self.max_tokens, self.n_predict, default_max_tokens
        )
        return SamplingParams(
            max_tokens=None if limit == _NO_LIMIT else limit,
            repetition_penalty=_first(self.repetition_penalty, self.repeat_penalty, 1.0),
            seed=None if self.seed == _RANDOM_SEED else self.seed,
            logprobs=logprobs,
            prediction=self.prediction.text if self.prediction else None,
            **self.model_dump(include=_PASSED_THROUGH, exclude_none=True),
        )


class CompletionBody(GenerationBody):
    prompt: str | ListOf[StrictInt]
    logprobs: StrictBool | int | None = None

    @model_validator(mode="before")
    @classmethod
    def _unwrap_lone_prompt(cls, body: Any) -> Any:
        match body:
            case {"prompt": [str() | list() as prompt]}:
                return {**body, "prompt": prompt}
            case {"prompt": [str() | list(), *_]}:
                raise ValueError("several prompts in one request are not supported")
        return body

    def params(self) -> SamplingParams:
        alternatives = None if self.logprobs is False else self.logprobs
        return self._params(default_max_tokens=16, logprobs=alternatives)


class ChatBody(GenerationBody):
    messages: ListOf[dict[str, Any]]
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        return self._params(default_max_tokens=None, logprobs=alternatives)


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
