"""Lists the texts that a grammar lets a sampler say, with a vocabulary small enough to try all."""

import numpy as np

from outrider.structured_output.source import GrammarSource, Structure
from outrider.structured_output.translation import translate
from outrider.structured_output.vocabulary import GrammarVocabulary

WORDS = ["aa", "ab", "ba", "bb", "aba", "aé", "é", "<b>"]
SPECIAL = ["<x>", "<y>", "<end>"]
PIECES = [bytes([byte]) for byte in range(255)] + [word.encode() for word in WORDS + SPECIAL]
X, Y, END = range(len(PIECES) - 3, len(PIECES))


def encode(text):
    """Take the longest token each time."""
    tokens, rest = [], text.encode()
    while rest:
        piece = max((piece for piece in PIECES[:X] if rest.startswith(piece)), key=len)
        tokens.append(PIECES.index(piece))
        rest = rest.removeprefix(piece)
    return tokens


VOCABULARY = GrammarVocabulary(PIECES, [X, Y], [END], encode)
TOKENIZER = VOCABULARY.tokenizer()


def matcher_of(kind, source):
    grammar = GrammarSource("start: @part", {"part": Structure(kind, source)}, "grammar")
    translation = translate(grammar, VOCABULARY)
    extra = translation.extra_special_tokens
    matcher = translation.matcher(VOCABULARY.tokenizer(extra) if extra else TOKENIZER)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def allowed(matcher):
    tokens = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
    assert not matcher.is_error(), matcher.get_error()
    return tokens


def accepts(matcher, text):
    """Return whether the masks lead to this text or list of tokens, and let it end there."""
    matcher = matcher.deep_copy()
    for token in encode(text) if isinstance(text, str) else text:
        if token not in allowed(matcher):
            return False
        matcher.consume_token(token)
    return END in allowed(matcher)


def texts_of(matcher, alphabet, longest):
    """Return every text of the alphabet up to that length. The special tokens read as X and Y."""
    usable = set(alphabet.encode())
    texts, seen, pending = set(), set(), [(matcher, b"")]
    while pending:
        matcher, said = pending.pop()
        for token in allowed(matcher):
            piece = {X: b"X", Y: b"Y"}.get(token, PIECES[token])
            longer = said + piece
            if token == END:
                texts.add(said.decode())
                continue
            fits = usable >= set(piece) and len(longer.decode(errors="replace")) <= longest
            if fits and (longer, token) not in seen:
                seen.add((longer, token))
                following = matcher.deep_copy()
                following.consume_token(token)
                pending.append((following, longer))
    return texts
