"""Says which token each stretch of a reply's text came from, and who proposed that token.

Rejected drafts may quote earlier replies with the same cache salt. Whoever shows them to a
stranger must first make sure that the salt is that stranger's alone.
"""

import codecs
from collections import deque
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from outrider.frontend.chat.scanner import PartKind, ReplyPart
from outrider.frontend.chat.shape import ReplyParser, ReplyShape
from outrider.sequence.request import DraftToken, EngineOutput, EngineRequest
from outrider.text.detokenizer import Detokenizer, StopStrings
from outrider.text.tokenizer import Tokenizer


class Rejected(NamedTuple):
    """Holds a run of one drafter's tokens that were verified and rejected."""

    drafter: str
    text: str


class Origin(NamedTuple):
    """Says who proposed a reply's token, which is None if only the target model did.

    `position` counts from 0, and `rejected` is the draft that the token replaced, from there on.
    """

    position: int
    drafter: str | None
    rejected: tuple[Rejected, ...] = ()


class Span(NamedTuple):
    """Holds text from one token. Every token has at least one span, which may be empty.

    A character that is split over tokens belongs to the one that completes it.
    """

    kind: PartKind
    text: str
    origin: Origin


class Tracer:
    """Splits one reply into spans. Its request must have `report_drafts`.

    Text lags behind its tokens twice: the engine holds back what may begin a stop string, and the
    parser what may begin a tag. The spans' text is always what those two let through.
    """

    def __init__(self, request: EngineRequest, shape: ReplyShape, tokenizer: Tokenizer) -> None:
        control_tokens = replace(request.control_tokens, first_header="")
        self._detokenizer = Detokenizer(tokenizer, StopStrings(()), request.options, control_tokens)
        self._pieces, self._parser = tokenizer.pieces, ReplyParser(shape)
        self._tokens = 0
        # It holds the start of a character that the reply has yet to finish.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Each token whose text the engine has yet to give, and how many characters are owed.
        self._owed: deque[tuple[Origin, int]] = deque()
        # What the parser has been given and has not passed on, and each character's token.
        self._unparsed, self._owners = "", list[Origin]()
        self._without_span: deque[Origin] = deque()

    def push(self, output: EngineOutput) -> list[Span]:
        for token, origin in zip(output.chunk.token_ids, self._origins(output), strict=True):
            self._owed.append((origin, len(self._detokenizer.push(token))))
            self._without_span.append(origin)
            self._tokens += 1
        spans: list[Span] = []
        text, ended = output.chunk.text, output.ending is not None
        while self._owed:
            origin, length = self._owed.popleft()
            last = ended and not self._owed
            share, text = (text, "") if last else (text[:length], text[length:])
            self._unparsed += share
            self._owners += [origin] * len(share)
            for part in self._parser.push(share, last):
                spans += self._spans(part, origin)
            if len(share) < length and not ended:
                self._owed.appendleft((origin, length - len(share)))
                break
        if ended:
            spans += self._empty_spans(self._tokens, "text")
        return spans

    def _origins(self, output: EngineOutput) -> list[Origin]:
        origins = []
        for place, token in enumerate(output.chunk.token_ids):
            position, drafts = self._tokens + place, output.drafts[place:]
            if drafts and drafts[0].token == token:
                origins.append(Origin(position, drafts[0].drafter))
            else:
                origins.append(Origin(position, None, tuple(self._rejected(drafts))))
            self._decoder.decode(self._pieces[token])
        return origins

    def _rejected(self, drafts: Sequence[DraftToken]) -> Iterator[Rejected]:
        decoder, left = copy(self._decoder), len(drafts)
        for drafter, run in groupby(drafts, lambda draft: draft.drafter):
            pieces = [self._pieces[draft.token] for draft in run]
            left -= len(pieces)
            yield Rejected(drafter, decoder.decode(b"".join(pieces), final=not left))

    def _spans(self, part: ReplyPart, latest: Origin) -> Iterator[Span]:
        """Split a part by token. Text that the parser made up goes to the `latest` token."""
        if (start := self._unparsed.rfind(part.text)) < 0:
            end, owners = len(self._unparsed), [latest] * len(part.text)
        else:
            end = start + len(part.text)
            owners = self._owners[start:end]
        self._unparsed, self._owners = self._unparsed[end:], self._owners[end:]
        for origin, run in groupby(zip(owners, part.text, strict=True), lambda pair: pair[0]):
            yield from self._empty_spans(origin.position, part.kind)
            if self._without_span and self._without_span[0] is origin:
                self._without_span.popleft()
            yield Span(part.kind, "".join(character for _, character in run), origin)

    def _empty_spans(self, before: int, kind: PartKind) -> Iterator[Span]:
        while self._without_span and self._without_span[0].position < before:
            yield Span(kind, "", self._without_span.popleft())
