"""Parses the engine's outputs into text, reasoning and tool calls, for every kind of caller."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from outrider.api.results import Chunk, FinishReason, TokenLogprob
from outrider.frontend.chat.scanner import PartKind, ReplyPart
from outrider.frontend.chat.shape import ReplyParser, ReplyShape
from outrider.frontend.origins import Span, Tracer
from outrider.sequence.request import Ending, EngineOutput, EngineRequest, PrefillProgress
from outrider.text.tokenizer import Tokenizer


@dataclass(slots=True)
class RequestOutput:
    """Holds what one step added to one reply, or after `join_outputs` the whole reply.

    Attributes:
        index: The number of the reply. Each prompt's choices are numbered in a row.
        prompt: The number of its prompt.
        first: It begins the reply, and has the `prompt_logprobs` if they were asked for.
        last: It ends the last unfinished reply of the request.
        spans: The parts again, token by token, if the request has `report_drafts`.
        progress: If set, the output says only how far the prefill has come.
    """

    index: int
    prompt: int
    first: bool
    last: bool
    parts: Sequence[ReplyPart] = ()
    token_ids: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()
    finish: FinishReason | None = None
    ending: Ending | None = None
    spans: Sequence[Span] = ()
    progress: PrefillProgress | None = None

    def text_of(self, kind: PartKind) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])

    @property
    def chunk(self) -> Chunk:
        """Return the output in the Python API's form, less any tool calls."""
        return Chunk(
            text=self.text_of("text"),
            reasoning=self.text_of("reasoning"),
            token_ids=tuple(self.token_ids),
            logprobs=tuple(self.logprobs),
            finish_reason=self.finish,
            stats=self.ending.stats if self.ending else None,
        )


class OutputProcessor:
    """Keeps the parser of each reply of one request, and the `endings` so far, by index."""

    def __init__(
        self, requests: Sequence[EngineRequest], shape: ReplyShape, tokenizer: Tokenizer
    ) -> None:
        self.endings: dict[int, Ending] = {}
        self._requests, self._shape, self._tokenizer = requests, shape, tokenizer
        self._choices = requests[0].options.choices
        self._parsers: dict[int, ReplyParser] = {}
        self._tracers: dict[int, Tracer] = {}

    def process(self, output: EngineOutput) -> RequestOutput:
        index, chunk, ending = output.index, output.chunk, output.ending
        prompt = index // self._choices
        if output.progress:
            return RequestOutput(index, prompt, first=False, last=False, progress=output.progress)
        if first := index not in self._parsers:
            self._parsers[index] = ReplyParser(self._shape)
            if (request := self._requests[prompt]).options.report_drafts:
                self._tracers[index] = Tracer(request, self._shape, self._tokenizer)
        parser = self._parsers[index]
        parts = parser.push(chunk.text, ended=ending is not None)
        if ending:
            self.endings[index] = ending
        called = chunk.finish_reason == "stop" and parser.calls_complete
        return RequestOutput(
            index=index,
            prompt=prompt,
            first=first,
            last=len(self.endings) == len(self._requests) * self._choices,
            parts=parts,
            token_ids=chunk.token_ids,
            logprobs=chunk.logprobs,
            prompt_logprobs=output.prompt_logprobs,
            finish="tool_calls" if called else chunk.finish_reason,
            ending=ending,
            spans=self._tracers[index].push(output) if self._tracers else (),
        )


def join_outputs(outputs: Sequence[RequestOutput]) -> RequestOutput:
    """Join all the outputs of one reply into one."""
    parts: list[ReplyPart] = []
    for kind, run in groupby((p for output in outputs for p in output.parts), lambda p: p.kind):
        texts = [part.text for part in run]
        parts += (ReplyPart(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
    return replace(
        outputs[-1],
        first=True,
        parts=parts,
        token_ids=[token for output in outputs for token in output.token_ids],
        logprobs=[entry for output in outputs for entry in output.logprobs],
        prompt_logprobs=outputs[0].prompt_logprobs,
        spans=[span for output in outputs for span in output.spans],
    )
