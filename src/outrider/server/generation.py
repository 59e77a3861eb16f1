"""Runs one call, and turns the engine's updates into the pieces that every dialect writes."""

import contextlib
import statistics
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from outrider.api.results import TokenLogprob
from outrider.engine.request import Ending, EngineOutput
from outrider.frontend.chat.scanner import PartKind, ReplyPart
from outrider.frontend.chat.shape import ReplyParser
from outrider.frontend.frontend import Frontend
from outrider.frontend.origins import Span, Tracer
from outrider.frontend.requests import GenerateRequest, Prepared
from outrider.server.totals import Totals

Finish = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True)
class Piece:
    """Some of one reply, or all of it.

    Attributes:
        index: Counts the replies of the call, each prompt's in a row.
        prompt: The number of its prompt.
        first: It begins the reply, and has the `prompt_logprobs` if they were asked for.
        totals: Set on the last piece of the whole call.
        spans: The parts again, token by token, if the call has its drafts reported.
    """

    index: int
    prompt: int
    first: bool
    parts: Sequence[ReplyPart]
    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob]
    prompt_logprobs: Sequence[TokenLogprob]
    finish: Finish | None
    ending: Ending | None
    totals: Totals | None = None
    spans: Sequence[Span] = ()

    def text_of(self, kind: PartKind) -> str:
        return "".join([part.text for part in self.parts if part.kind == kind])


class Generation:
    def __init__(
        self,
        frontend: Frontend,
        call: GenerateRequest,
        prepared: Prepared,
        updates: AsyncGenerator[list[EngineOutput], None],
    ) -> None:
        self.frontend, self.call, self.prepared = frontend, call, prepared
        self.totals: Totals | None = None
        self._updates = updates
        self._parsers: dict[int, ReplyParser] = {}
        self._endings: dict[int, Ending] = {}
        self._tracers = [
            Tracer(job, prepared.shape, frontend.model.tokenizer)
            for job in prepared.jobs
            if job.options.report_drafts
            for _ in range(job.options.choices)
        ]

    async def pieces(self) -> AsyncGenerator[list[Piece], None]:
        """As many at a time as have come. Closing it cancels what is left."""
        async with contextlib.aclosing(self._updates) as batches:
            async for updates in batches:
                yield [self._piece(update) for update in updates]

    async def whole(self) -> tuple[list[Piece], Totals]:
        """One piece for each reply that is wanted."""
        replies: list[list[Piece]] = [[] for _ in range(self.call.replies)]
        async with contextlib.aclosing(self.pieces()) as batches:
            async for pieces in batches:
                for piece in pieces:
                    replies[piece.index].append(piece)
        assert self.totals
        joined = list(map(_joined, replies))
        return self._best(joined) if self.call.best else joined, self.totals

    def _piece(self, update: EngineOutput) -> Piece:
        index, chunk, ending = update.index, update.chunk, update.ending
        if first := index not in self._parsers:
            self._parsers[index] = ReplyParser(self.prepared.shape)
        parser, choices = self._parsers[index], self.call.options.choices
        parts = parser.push(chunk.text, ended=ending is not None)
        finish: Finish | None = chunk.finish_reason
        if ending and finish:
            self._endings[index] = ending
            finish = "tool_calls" if finish == "stop" and parser.made_whole_calls else finish
            if len(self._endings) == self.call.replies:
                self.totals = Totals([self._endings[i] for i in sorted(self._endings)], choices)
        return Piece(
            index=index,
            prompt=index // choices,
            first=first,
            parts=parts,
            token_ids=chunk.token_ids,
            logprobs=chunk.logprobs,
            prompt_logprobs=update.prompt_logprobs,
            finish=finish,
            ending=ending,
            totals=self.totals,
            spans=self._tracers[index].push(update) if self._tracers else (),
        )

    def _best(self, replies: list[Piece]) -> list[Piece]:
        kept: list[Piece] = []
        for _, rivals in groupby(replies, key=lambda reply: reply.prompt):
            kept += sorted(rivals, key=_mean_logprob, reverse=True)[: self.call.best]
        asked = self.call.params.logprobs is not None
        return [
            replace(reply, index=index, logprobs=reply.logprobs if asked else ())
            for index, reply in enumerate(kept)
        ]


def _mean_logprob(reply: Piece) -> float:
    return statistics.fmean([entry.logprob for entry in reply.logprobs] or [0.0])


def _joined(pieces: Sequence[Piece]) -> Piece:
    parts: list[ReplyPart] = []
    for kind, run in groupby((p for piece in pieces for p in piece.parts), lambda part: part.kind):
        texts = [part.text for part in run]
        parts += (ReplyPart(kind, text) for text in (texts if kind == "call" else ["".join(texts)]))
    return replace(
        pieces[-1],
        first=True,
        parts=parts,
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
        prompt_logprobs=pieces[0].prompt_logprobs,
        spans=[span for piece in pieces for span in piece.spans],
    )
