"""The two n-gram drafters, which differ only in the texts that they copy from."""

import json
import math
from abc import abstractmethod
from collections import abc

from outrider.api.results import PREDICTION
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.speculation.drafters.lookup.matcher import (
    BYTES_PER_SLOT,
    GROWTH,
    PRIOR,
    IndexedText,
    Matcher,
    pack_query,
)
from outrider.speculation.drafters.lookup.reply_memory import ReplyMemory

_MAX_QUOTED_TOKENS_PER_TOKEN = 2
# How far back from an escape the string's opening quote is sought.
_RECENT_TOKENS = 128
# The sequence with its room to grow, its quoted prompt, and a prediction with the reply's copy.
BYTES_PER_TOKEN = math.ceil(BYTES_PER_SLOT * (2 * GROWTH + _MAX_QUOTED_TOKENS_PER_TOKEN))


class _NgramDrafter(BatchDrafter):
    prior = PRIOR
    typical_tokens = 8
    free = True

    def __init__(self) -> None:
        self._matcher = Matcher()
        self._nothing = IndexedText()

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        packed = [word for query in queries for word in self._pack(query)]
        return self._matcher.propose(queries, packed)

    @abstractmethod
    def _pack(self, query: DraftQuery) -> list[int]:
        """Call `pack_query` with the texts that this drafter copies from."""


class LookupDrafter(_NgramDrafter):
    """Prompt lookup: drafts on the bet that text which has begun to repeat will go on repeating.

    `encode` must add no special tokens. With `reply_memory`, it also copies from earlier replies
    that have the same drafter salt.
    """

    name = "lookup"
    kind = "lookup"

    def __init__(
        self,
        pieces: abc.Sequence[bytes],
        encode: abc.Callable[[str], list[int]],
        reply_memory: bool,
    ) -> None:
        super().__init__()
        self._pieces, self._encode, self._remembers = pieces, encode, reply_memory
        self._backslashes = frozenset(token for token, piece in enumerate(pieces) if b"\\" in piece)
        self._memory = ReplyMemory()
        self._texts: dict[int, IndexedText] = {}
        self._quoted: dict[int, IndexedText] = {}

    def estimated_rows(self, query: DraftQuery) -> int:
        return 1

    def release(self, sequence: Sequence) -> None:
        self._texts.pop(sequence.id, None)
        self._quoted.pop(sequence.id, None)
        if self._remembers and sequence.has_whole_reply and not sequence.request.has_unique_replies:
            self._memory.remember(sequence.drafter_salt, sequence.tokens[sequence.prompt_length :])

    def _pack(self, query: DraftQuery) -> list[int]:
        sequence = query.sequence
        text = self._texts.get(sequence.id)
        if text is None:
            text = self._texts[sequence.id] = IndexedText(sequence.tokens[: sequence.prompt_length])
        new = sequence.tokens[text.length :]
        if not (self._backslashes.isdisjoint(new) or sequence.id in self._quoted):
            self._index_quoted_prompt(sequence)
        quoted = self._quoted.get(sequence.id, self._nothing)
        replies = self._memory.by_salt.get(sequence.drafter_salt, self._nothing)
        return pack_query(query, text, new, text, quoted, replies)

    def _index_quoted_prompt(self, sequence: Sequence) -> None:
        """Index the prompt as a JSON string, if the reply has a backslash after a double quote.

        Inside a JSON string, newlines and quotes are escaped, so the same text has other tokens.
        """
        tokens, length = sequence.tokens, sequence.prompt_length
        recent = self._spell(tokens[max(length, len(tokens) - _RECENT_TOKENS) :])
        if b"\\" in recent.partition(b'"')[2]:
            prompt = self._spell(tokens[:length]).decode(errors="replace")
            quoted = self._encode(json.dumps(prompt, ensure_ascii=False))
            self._quoted[sequence.id] = IndexedText(
                quoted[-_MAX_QUOTED_TOKENS_PER_TOKEN * length :]
            )

    def _spell(self, tokens: list[int]) -> bytes:
        # A model's vocabulary may be padded beyond its tokenizer's.
        return b"".join([self._pieces[token] for token in tokens if token < len(self._pieces)])


class PredictionDrafter(_NgramDrafter):
    """Predicted outputs: drafts from the reply that the client expects, allowing for edits."""

    name = PREDICTION
    kind = "prediction"

    def __init__(self) -> None:
        super().__init__()
        self._texts: dict[int, tuple[IndexedText, IndexedText]] = {}

    def estimated_rows(self, query: DraftQuery) -> int:
        return 1 if query.sequence.request.prediction else 0

    def release(self, sequence: Sequence) -> None:
        self._texts.pop(sequence.id, None)

    def _pack(self, query: DraftQuery) -> list[int]:
        sequence = query.sequence
        if sequence.id not in self._texts:
            reply = IndexedText(searchable=False)
            reply.expect_copy_of_main_source()
            prediction = IndexedText(sequence.request.prediction[: sequence.max_length])
            self._texts[sequence.id] = reply, prediction
        reply, prediction = self._texts[sequence.id]
        new = sequence.tokens[sequence.prompt_length + reply.length :]
        return pack_query(query, reply, new, prediction, self._nothing, self._nothing)
