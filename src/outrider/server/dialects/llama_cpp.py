"""llama.cpp's `/completion` and `/infill`, with its defaults and its order of samplers."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from outrider.api.options import Options
from outrider.api.params import LLAMA_CPP_FIELDS, SamplingParams
from outrider.api.sampling_settings import (
    LLAMA_CPP_DEFAULTS,
    LLAMA_CPP_RANDOM_SEEDS,
)
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.server.dialects.base import (
    Defaults,
    Json,
    Writer,
    described_logprob,
    described_progress,
)
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.completions import Prompts, listed_prompts
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import Alternatives, ChoiceCount, SamplingBody, Word
from outrider.text.infill import Infill

_MOST_FIELDS = 64
_BREAKERS = "dry_sequence_breakers"


class LlamaCppBody(SamplingBody):
    fallbacks = LLAMA_CPP_DEFAULTS
    # SillyTavern always sends these. The temperature is last here, and raw text has no reasoning.
    tolerated: ClassVar[tuple[str, ...]] = ("temperature_last", "include_reasoning")
    random_seeds = LLAMA_CPP_RANDOM_SEEDS

    n: ChoiceCount | None = None
    n_cmpl: ChoiceCount | None = None
    n_probs: Alternatives | None = None
    logprobs: Alternatives | None = None
    post_sampling_probs: bool | None = None
    return_tokens: bool | None = None
    response_fields: Annotated[ListOf[Word], Field(max_length=_MOST_FIELDS)] | None = None

    def writer(self, generation: Generation) -> "NativeWriter":
        return NativeWriter(generation, self)

    def _native_request(self, prompts: Sequence[AnyPrompt], defaults: Defaults) -> GenerateRequest:
        if self.temperature and self.temperature < 0:
            self.temperature = 0.0
        logprobs, choices = self.n_probs or self.logprobs or None, self.n_cmpl or self.n or 1
        post = bool(self.post_sampling_probs and logprobs)
        return self._request(
            prompts, defaults, logprobs=logprobs, choices=choices, post_sampling_probs=post
        )


class NativeBody(LlamaCppBody):
    """Continue one or more prompts, in llama.cpp's terms."""

    prompt: Prompts

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        return self._native_request(listed_prompts(self.prompt), defaults)


class ExtraFile(RequestModel):
    filename: str = ""
    text: str


class InfillBody(LlamaCppBody):
    """Fill in the middle, between a prefix and a suffix."""

    # llama.vim and llama.vscode always send these, which only end a suggestion sooner.
    tolerated = (*LlamaCppBody.tolerated, "n_indent", "t_max_predict_ms")

    input_prefix: str
    input_suffix: str
    input_extra: ListOf[ExtraFile] | None = None
    prompt: str | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        infill = Infill(
            prefix=self.input_prefix + (self.prompt or ""),
            suffix=self.input_suffix,
            param="input_suffix",
            files=[(file.filename, file.text) for file in self.input_extra or ()],
        )
        return self._native_request([infill], defaults)


class NativeWriter(Writer):
    def __init__(self, generation: Generation, body: LlamaCppBody) -> None:
        super().__init__(generation)
        self._returns_tokens = bool(body.return_tokens or body.stream)
        self._fields = body.response_fields
        self._counts = Counter[int]()
        self._with_new_line: set[int] = set()

    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json | list[Json]:
        results = [self._result(reply, self._content(reply)) for reply in replies]
        return results if len(results) > 1 else results[0]

    def events(self, output: RequestOutput) -> list[Json]:
        content = self._content(output)
        if not output.finish:
            return [content]
        emptied = content.keys() & {"tokens", "completion_probabilities"}
        nothing: Json = {key: [] for key in emptied}
        return [content, self._result(output, content | nothing | {"content": ""})]

    def progress_events(self, output: RequestOutput) -> list[Json]:
        return [self._content(output) | described_progress(output)]

    def _content(self, output: RequestOutput) -> Json:
        index, text = output.index, output.text_of("text")
        self._counts[index] += len(output.token_ids)
        if "\n" in text:
            self._with_new_line.add(index)
        content = {
            "index": index,
            "content": text,
            "tokens": list(output.token_ids) if self._returns_tokens else [],
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._counts[index],
            "tokens_evaluated": len(self.generation.engine_requests[output.prompt].prompt),
        }
        if output.logprobs:
            post = self.generation.request.options.post_sampling_probs
            entries = [described_logprob(entry, True, as_prob=post) for entry in output.logprobs]
            content["completion_probabilities"] = entries
        return content

    def _result(self, output: RequestOutput, content: Json) -> Json:
        assert output.ending
        request, word = self.generation.engine_requests[output.prompt], output.ending.stop_string
        length = len(request.prompt) + self._counts[output.index]
        result = content | Totals([output.ending]).report()
        result |= {
            "stop": True,
            "model": self.generation.model_name,
            "generation_settings": described_settings(request.params, request.options)
            | described_rules(request.params),
            "prompt": self.model.tokenizer.decode(request.prompt),
            "has_new_line": output.index in self._with_new_line,
            "truncated": output.finish == "length" and length >= self.generation.frontend.context,
            "stop_type": "limit" if output.finish == "length" else "word" if word else "eos",
            "stopping_word": word or "",
            "tokens_cached": output.ending.stats.cached_tokens,
        }
        if not self._fields:
            return result
        found = {path: _at(result, path) for path in self._fields}
        return {path: value for path, value in found.items() if value is not None}


def described_settings(params: SamplingParams, options: Options) -> Json:
    """Describe the settings that tell nothing of a request's text, so that /slots may show them."""
    limit, window = params.max_tokens or -1, options.penalty_window
    return {
        "n_predict": limit,
        "max_tokens": limit,
        "temperature": params.temperature,
        "top_k": params.top_k,
        "top_p": params.top_p,
        "min_p": params.min_p,
        "repeat_penalty": params.repetition_penalty,
        "presence_penalty": params.presence_penalty,
        "frequency_penalty": params.frequency_penalty,
        "repeat_last_n": -1 if window in (None, sys.maxsize) else window,
        "samplers": options.samplers,
        **{name: getattr(params, name) for name in LLAMA_CPP_FIELDS if name != _BREAKERS},
        "post_sampling_probs": options.post_sampling_probs,
        "min_tokens": params.min_tokens,
        "ignore_eos": params.ignore_eos,
    }


def described_rules(params: SamplingParams) -> Json:
    """Describe the other settings, which are only for whoever gave them."""
    return {
        "seed": max(LLAMA_CPP_RANDOM_SEEDS) if params.seed is None else params.seed,
        "stop": params.stop,
        _BREAKERS: params.dry_sequence_breakers,
        "logit_bias": [{"token": token, "bias": bias} for token, bias in params.logit_bias.items()],
    }


def _at(value: Any, path: str) -> Any:
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
