"""OpenAI's `/v1/completions`."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, ClassVar, cast

from pydantic import AfterValidator, StrictBool, StrictInt

from outrider.api.errors import RequestError
from outrider.api.results import TokenLogprob
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.prompts import Mixed
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.server.dialects.base import Defaults, Json, first_given
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.generation import Generation
from outrider.server.dialects.openai import OpenAiBody, OpenAiWriter
from outrider.server.dialects.sampling import Alternatives
from outrider.text.infill import Infill


def _no_media(data: object) -> None:
    if data:
        raise ValueError("this server takes only text, and no images or audio")


class PromptObject(RequestModel):
    """A prompt in the form that llama.cpp has for text with images."""

    prompt_string: str
    multimodal_data: Annotated[object, AfterValidator(_no_media)] = None


_Mixed = ListOf[StrictInt | str]
Prompts = str | PromptObject | _Mixed | ListOf[str | PromptObject | _Mixed]


def listed_prompts(
    given: str | PromptObject | Sequence[int | str | PromptObject | Mixed],
) -> list[str | Mixed]:
    """Return the prompts. A list with a token id in it is one, in which llama.cpp allows text."""
    listed = [given] if isinstance(given, str | PromptObject) else given
    texts = (each.prompt_string if isinstance(each, PromptObject) else each for each in listed)
    several = [each for each in texts if not isinstance(each, int)]
    return several if len(several) == len(listed) else [cast(Mixed, given)]


class CompletionBody(OpenAiBody):
    """Continue one or more prompts."""

    fallbacks: ClassVar[Defaults] = {"max_tokens": 16}

    prompt: Prompts
    suffix: str | None = None
    echo: bool | None = None
    logprobs: StrictBool | int | None = None
    n_probs: Alternatives | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        logprobs = None if self.logprobs is False else self.logprobs
        logprobs = first_given(logprobs, self.n_probs or None)
        of_prompt = first_given(self.prompt_logprobs, logprobs if self.echo else None)
        return self._request_with_choices(self._prompts(), defaults, logprobs, of_prompt)

    def writer(self, generation: Generation) -> "CompletionWriter":
        return CompletionWriter(generation, self)

    def _prompts(self) -> Sequence[AnyPrompt]:
        prompts = listed_prompts(self.prompt)
        if not self.suffix:
            return prompts
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        if self.echo or len(texts) < len(prompts):
            raise RequestError("suffix needs a prompt that is text, and no echo", "suffix")
        return [Infill(prefix=text, suffix=self.suffix, param="suffix") for text in texts]


class CompletionWriter(OpenAiWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, body: CompletionBody) -> None:
        super().__init__(generation, body)
        self._echoes = bool(body.echo)
        self._lengths = Counter[int]()
        tokenizer = self.model.tokenizer
        self._hidden = () if generation.request.options.keep_special_tokens else tokenizer.special

    def _content(self, output: RequestOutput, whole: bool) -> Json:
        echoing = self._echoes and output.first
        echoed = self._prompt_text(output.prompt) if echoing else ""
        logprobs = None
        if self.generation.request.params.logprobs is not None and (echoing or output.logprobs):
            self._lengths[output.index] += len(echoed)
            logprobs = _columns(output.logprobs, self._offsets(output))
            if echoing:
                before = self._prompt_columns(output, len(echoed))
                logprobs = {key: before[key] + column for key, column in logprobs.items()}
        return {"text": echoed + output.text_of("text"), "logprobs": logprobs}

    def _prompt_text(self, number: int) -> str:
        request = self.generation.request
        if isinstance(text := request.prompts[number], str) and text and not request.keep_last:
            return text
        return self.model.tokenizer.decode(self.generation.engine_requests[number].prompt)

    def _offsets(self, output: RequestOutput) -> list[int]:
        shown = (b"" if e.token_id in self._hidden else e.token_bytes for e in output.logprobs)
        *offsets, end = accumulate(map(_characters, shown), initial=self._lengths[output.index])
        self._lengths[output.index] = end
        return offsets

    def _prompt_columns(self, output: RequestOutput, length: int) -> Json:
        """Return the echoed prompt's logprobs, of which the first token has none.

        Offsets count back from the end of the text, since a tokenizer adds its tokens in front.
        """
        prompt = self.generation.engine_requests[output.prompt].prompt
        pieces = self.model.tokenizer.pieces
        to_the_end = list(accumulate(_characters(pieces[token]) for token in reversed(prompt)))
        first, *offsets = (max(length - distance, 0) for distance in reversed(to_the_end))
        opening = pieces[prompt[0]].decode(errors="backslashreplace")
        columns = _columns(output.prompt_logprobs, offsets)
        heads = opening, None, None, first
        return {key: [head, *columns[key]] for key, head in zip(columns, heads, strict=True)}


def _columns(entries: Sequence[TokenLogprob], offsets: list[int]) -> Json:
    return {
        "tokens": [entry.token for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [{e.token: e.logprob for e in (*entry.top, entry)} for entry in entries],
        "text_offset": offsets,
    }


def _characters(text: bytes) -> int:
    """In UTF-8, every byte but a continuation byte starts a character."""
    return sum(byte & 0xC0 != 0x80 for byte in text)
