"""The bytes that each token of a vocabulary stands for."""

import re
from collections.abc import Callable, Mapping

import tokenizers

from outrider.api.errors import ModelError

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def pieces_of(backend: tokenizers.Tokenizer, added: Mapping[int, str]) -> list[bytes]:
    """By token id, with `added` giving the text of the added tokens. A gap in the ids is empty."""
    vocabulary = backend.get_vocab(with_added_tokens=True)
    size = max(vocabulary.values(), default=-1) + 1
    if not 0 < size <= 2 * len(vocabulary) + 1024:
        raise ModelError("the tokenizer's vocabulary is empty or mostly gaps")
    pieces, spell = [b""] * size, _speller(backend)
    for text, index in vocabulary.items():
        # Gemma 3's added tokens include runs of spaces, which are written as learned ones are.
        is_verbatim = index in added and text.strip(SENTENCEPIECE_SPACE)
        pieces[index] = added[index].encode() if is_verbatim else spell(text)
    return pieces


def _speller(backend: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    """The library only decodes whole strings, which loses the bytes of a split character."""
    decoder = backend.decoder
    if decoder is None:
        return lambda text: f" {text}".encode()
    description = decoder.__getstate__().decode()
    if '"ByteLevel"' in description:
        return _spell_byte_level
    if '"ByteFallback"' in description or '"Metaspace"' in description:
        return _spell_sentencepiece
    return lambda text: str(decoder.decode(["a", text]))[1:].encode()


def _byte_level_alphabet() -> dict[int, int]:
    """Printable bytes stand for themselves, and the others for the characters from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + rank: byte for rank, byte in enumerate(hidden)}


_ALPHABET = _byte_level_alphabet()


def _spell_byte_level(text: str) -> bytes:
    try:
        return text.translate(_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _spell_sentencepiece(text: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace(SENTENCEPIECE_SPACE, " ").encode()
