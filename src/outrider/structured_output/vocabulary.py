"""A model's vocabulary, in the form that llguidance takes."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import pairwise

from llguidance import LLTokenizer, TokenizerWrapper


class GrammarVocabulary:
    """Provides what llguidance's `TokenizerWrapper` reads. `encode` must keep every byte.

    No text in a grammar matches a special token: only a terminal that names the token does.
    """

    bos_token_id = None

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Collection[int],
        end_tokens: Collection[int],
        encode: Callable[[str], list[int]],
    ) -> None:
        ends = sorted(token for token in end_tokens if 0 <= token < len(pieces))
        if not ends:  # llguidance needs an end token, so the model gets one that it cannot sample.
            pieces, ends = [*pieces, b"<end>"], [len(pieces)]
        self.tokens, self.encode = pieces, encode
        self.special_token_ids = sorted(token for token in {*special, *ends} if token < len(pieces))
        self.end_tokens, self.eos_token_id = ends, ends[0]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize forced text, cutting it in two wherever it spells a special token.

        Otherwise `encode` would copy the whole tokenizer in each worker.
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
        return LLTokenizer(wrapper, eos_token=self.end_tokens)
