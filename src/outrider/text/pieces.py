"""The bytes that each token of a vocabulary stands for."""

import re
from collections.abc import Callable, Mapping

import tokenizers

from outrider.api.errors import ModelError

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others as characters from U+0100 on.
_BYTE_BY_CHARACTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def pieces_of(backend: tokenizers.Tokenizer, added: Mapping[int, str]) -> list[bytes]:
    """Return each token's bytes, which are empty for an unused id. `added` tokens are verbatim."""
    vocabulary = backend.get_vocab(with_added_tokens=True)
    size = max(vocabulary.values(), default=-1) + 1
    if not 0 < size <= 2 * len(vocabulary) + 1024:
        raise ModelError("the tokenizer's vocabulary is empty or mostly gaps")
    pieces, decode = [b""] * size, _piece_decoder(backend)
    for text, index in vocabulary.items():
        # Gemma 3's added tokens include runs of spaces, which are written as learned ones are.
        is_verbatim = index in added and text.strip(SENTENCEPIECE_SPACE)
        pieces[index] = added[index].encode() if is_verbatim else decode(text)
    return pieces


def _piece_decoder(backend: tokenizers.Tokenizer) -> Callable[[str], bytes]:
    """Return a decoder to bytes. The library's decodes to text, which loses partial characters."""
    decoder = backend.decoder
    if decoder is None:
        return lambda text: f" {text}".encode()
    description = decoder.__getstate__().decode()
    if '"ByteLevel"' in description:
        return _decode_byte_level
    if '"ByteFallback"' in description or '"Metaspace"' in description:
        return _decode_sentencepiece
    return lambda text: str(decoder.decode(["a", text]))[1:].encode()


def _decode_byte_level(text: str) -> bytes:
    try:
        return text.translate(_BYTE_BY_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _decode_sentencepiece(text: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace(SENTENCEPIECE_SPACE, " ").encode()
