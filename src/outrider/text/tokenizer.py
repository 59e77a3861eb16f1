"""Text to token ids, and token ids to bytes."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping

import tokenizers

from outrider.core.errors import ModelError, RequestError, first_line

# The library's own thread pool would compete with the kernels for cores.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """
    Attributes:
        pieces: The bytes of each token. A token may hold only a part of a character.
        added: Tokens outside the learned vocabulary, such as a chat format's markers.
        special: Those of them that a reply's text leaves out.
        end_tokens: Those that end a reply.
        named_tokens: `bos_token` and its kin, for the chat template.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_tokens: Collection[int],
        named_tokens: Mapping[str, str],
        chat_template: str | None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        _try_out(backend)
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.pieces = _pieces(backend, {index: token.content for index, token in added.items()})
        self.added = frozenset(added)
        self.special = frozenset(index for index, token in added.items() if token.special)
        self._special_by_text = {added[index].content: index for index in self.special}
        self.end_tokens = frozenset(end_tokens)
        self.named_tokens = named_tokens
        self.chat_template = chat_template
        self.longest_piece = max(map(len, self.pieces))

    def special_tokens_among(self, strings: Iterable[str]) -> list[int]:
        tokens = (self._special_by_text.get(string) for string in strings)
        return [token for token in tokens if token is not None]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            # Unlike `encode`, this lets go of the GIL, which the engine needs between passes.
            [encoding] = self._backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except UnicodeEncodeError as error:
            message = f"the prompt is not valid Unicode text: see character {error.start}"
            raise RequestError(message, param="prompt") from None
        except Exception as error:  # the library raises nothing more specific
            raise RequestError(f"cannot tokenize the prompt: {first_line(error)}") from None
        return list(encoding.ids)


def _try_out(backend: tokenizers.Tokenizer) -> None:
    """Some faults show only in use, as a Rust panic, which is not even an `Exception`."""
    try:
        backend.encode("")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"the model's tokenizer is damaged: {first_line(error)}") from None


def _pieces(backend: tokenizers.Tokenizer, added: Mapping[int, str]) -> list[bytes]:
    vocabulary = backend.get_vocab(with_added_tokens=True)
    size = max(vocabulary.values(), default=-1) + 1
    if not 0 < size <= 2 * len(vocabulary) + 1024:
        raise ModelError("the tokenizer's vocabulary is empty or mostly gaps")
    pieces, spell = [b""] * size, _speller(backend)
    for text, index in vocabulary.items():
        pieces[index] = added[index].encode() if index in added else spell(text)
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
