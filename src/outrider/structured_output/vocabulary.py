"""A model's vocabulary, in the form that llguidance takes."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

from llguidance import LLTokenizer, TokenizerWrapper


@dataclass(frozen=True)
class GrammarVocabulary:
    """The names are those that llguidance reads. `encode` must keep every byte.

    No text in a grammar matches a special token: only a terminal that names the token does.
    """

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    end_tokens: Sequence[int]
    encode: Callable[[str], list[int]]
    bos_token_id: None = None

    @classmethod
    def of(
        cls,
        pieces: Sequence[bytes],
        special: Collection[int],
        end_tokens: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> Self:
        ends = sorted(token for token in end_tokens if 0 <= token < len(pieces))
        if not ends:  # llguidance needs an end token, so the model gets one that it cannot say.
            pieces, ends = [*pieces, b"<end>"], [len(pieces)]
        marked = sorted(token for token in {*special, *ends} if token < len(pieces))
        return cls(pieces, marked, ends, encode)

    @property
    def eos_token_id(self) -> int:
        return self.end_tokens[0]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize forced text. Where it spells a special token it is cut in two, which spares
        each worker the copy of the whole tokenizer that `encode` would otherwise make.
        """
        cuts = [found.start() + 1 for found in self._special_texts.finditer(text)]
        parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        return [token for part in parts for token in self.encode(part.decode())]

    @cached_property
    def _special_texts(self) -> re.Pattern[bytes]:
        texts = (self.tokens[token] for token in self.special_token_ids)
        escaped = [re.escape(text) for text in texts if text[:1].isascii() and len(text) > 1]
        return re.compile(b"|".join(escaped) or b"(?!)")

    def tokenizer(self, more_special: Collection[int] = ()) -> LLTokenizer:
        wrapper = TokenizerWrapper(self)
        wrapper.special_token_ids = sorted({*self.special_token_ids, *more_special})
        return LLTokenizer(wrapper, eos_token=list(self.end_tokens))
