"""Carries text from a target's tokens to those of a draft model, and its predictions back."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import FloatArray
from outrider.text.tokenizer import Tokenizer

# The likeliest tokens of each row that are translated, and the least probability that counts.
_CANDIDATES, _NEGLIGIBLE = 24, 1e-4


class TurnMarkers(NamedTuple):
    """The text that a chat template puts around messages. `reply` ends a prompt."""

    user_first: str = ""
    system_first: str = ""
    system_to_user: str = "\n\n"
    user_to_assistant: str = "\n\n"
    assistant_to_user: str = "\n\n"
    reply: str = "\n\n"


class VocabularyBridge:
    def __init__(
        self, target: Tokenizer, draft: Tokenizer, markers: tuple[TurnMarkers, TurnMarkers]
    ) -> None:
        self.target, self.draft = target, draft
        (theirs, ours), self._markers = markers, markers
        self._swaps = {a: b for a, b in zip(theirs[::-1], ours[::-1], strict=True) if a.strip()}
        longest_first = sorted(self._swaps, key=len, reverse=True)
        self._any_marker = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        for each in target, draft:  # Spelling out a special token is slow the first time.
            each.encode_verbatim(each.decode(sorted(each.special)[:1]))
        self._target_ids = _ordinary_tokens(target)
        draft_ids = _ordinary_tokens(draft)
        self._sorted_pieces = sorted(draft_ids)
        self._sorted_ids = np.array([draft_ids[piece] for piece in self._sorted_pieces])
        self._first_token = lru_cache(maxsize=1 << 16)(self._first_token_of)

    def prompt(self, tokens: Sequence[int]) -> list[int]:
        """Return the target's prompt in the draft's tokens and chat template."""
        (theirs, ours), text, ending = self._markers, self.target.decode(tokens), ""
        if is_chat := bool(theirs.reply.strip()) and text.endswith(theirs.reply):
            text, ending = text.removesuffix(theirs.reply), ours.reply
        text = self._any_marker.sub(lambda found: self._swaps[found[0]], text) + ending
        return self.draft.encode_chat_pieces([text], not (is_chat and ours.user_first))

    def next_tokens(
        self, open_tokens: Sequence[int], rows: FloatArray, last_token: int
    ) -> dict[int, float]:
        """Return the probability of each likely next token of the target, after its `last_token`.

        The text may end in the middle of what the draft would write as one token. So its last
        `open_tokens` are reconsidered: row i of the logits comes before open token i, and any
        longer token that begins with the rest of the text counts too. One more row follows them.
        """
        weights = np.exp(rows - rows.max(axis=1, keepdims=True))
        pieces = [self.draft.pieces[token] for token in open_tokens]
        found, reach, total = defaultdict[int, float](float), 1.0, 0.0
        for place, row in enumerate(weights):
            rest, reach = b"".join(pieces[place:]), reach / float(row.sum())
            longer = self._longer_than(rest) if rest else np.flatnonzero(row > _NEGLIGIBLE)
            longer = longer[longer < len(row)]
            total += reach * float(row[longer].sum())
            for token in longer[np.argsort(-row[longer])[:_CANDIDATES]].tolist():
                more = b"" if token in self.draft.special else self.draft.pieces[token][len(rest) :]
                # The target would not have stopped short of a token that it has whole.
                if rest and self.target.pieces[last_token] + more in self._target_ids:
                    total -= reach * float(row[token])
                elif more and (first := self._first_token(more)) is not None:
                    found[first] += reach * float(row[token])
            reach *= float(row[open_tokens[place]]) if rest else 0.0
        return {token: weight / total for token, weight in found.items() if 0 < weight <= 2 * total}

    def _longer_than(self, prefix: bytes) -> NDArray[np.int64]:
        first = bisect_left(self._sorted_pieces, prefix + b"\0")
        return self._sorted_ids[first : bisect_left(self._sorted_pieces, prefix + b"\xff", first)]

    def _first_token_of(self, piece: bytes) -> int | None:
        if piece in self._target_ids:
            return self._target_ids[piece]
        return next(iter(self.target.encode_verbatim(piece.decode(errors="ignore"))), None)


def _ordinary_tokens(tokenizer: Tokenizer) -> dict[bytes, int]:
    """Map pieces to ids. Of equal pieces the last wins, since byte fallbacks come first."""
    numbered = enumerate(tokenizer.pieces)
    return {piece: token for token, piece in numbered if piece and token not in tokenizer.special}
