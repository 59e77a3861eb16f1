"""Encodes text as token ids, and decodes token ids to bytes, with the `tokenizers` library."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import tokenizers
import xxhash

from outrider.api.errors import ModelError, RequestError, first_line
from outrider.text.control_tokens import TAGS, with_turn_ends

# The library's own thread pool would compete with the kernels for cores.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

SENTENCEPIECE_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others as characters from U+0100 on.
BYTE_BY_CHARACTER = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))
# No vocabulary merges this with what follows, so it can absorb a tokenizer's prefix space.
_SEPARATOR = "\x02"


class Frame(NamedTuple):
    """The special tokens around one text, or around and between two.

    `second` counts those that come before the first token of type 1, if there is such a token.
    """

    before: list[int]
    between: list[int]
    after: list[int]
    second: int | None


class Tokenizer:
    """A model's tokenizer, with its end tokens and chat templates.

    Attributes:
        pieces: The bytes of each token. A token may hold only a part of a character.
        added: Tokens outside the learned vocabulary, such as a chat format's control tokens.
        special: The added tokens that a reply's text leaves out.
        end_tokens: The tokens that end a reply.
        named_tokens: `bos_token`, `eos_token` and the like, for the chat template.
        tool_template: The template that replaces `chat_template` when there are tools, if any.
        chat_start: The token that every chat begins with, even if its template does not write it.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        end_tokens: Collection[int],
        named_tokens: Mapping[str, str],
        chat_template: str | None,
        tool_template: str | None = None,
        *,
        chat_start: int | None = None,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        _check_encodes(backend)
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.pieces = _pieces_of(backend, {index: token.content for index, token in added.items()})
        self.added = frozenset(added)
        self.special = frozenset(i for i, t in added.items() if t.special and t.content not in TAGS)
        self._special_by_text = {added[index].content: index for index in self.special}
        self.added_by_text = {token.content: index for index, token in added.items()}
        self.end_tokens = with_turn_ends(end_tokens, self.added_by_text)
        self.named_tokens = named_tokens
        self.chat_template, self.tool_template = chat_template, tool_template
        self.chat_start = chat_start
        self.longest_piece = max(map(len, self.pieces))

    def digest(self) -> str:
        """Hash everything that decides a text's tokens and a reply's end."""
        settings = sorted(self.end_tokens), sorted(self.named_tokens.items()), self.chat_start
        return xxhash.xxh3_64_hexdigest(f"{self._backend.to_str()} {settings!a}".encode())

    def special_tokens_among(self, strings: Iterable[str]) -> list[int]:
        return [self._special_by_text[each] for each in strings if each in self._special_by_text]

    @cached_property
    def message_ends(self) -> frozenset[int]:
        """The tokens with which chat templates close one message or open the next."""
        return self.special.union(self.end_tokens)

    @cached_property
    def line_ends(self) -> frozenset[int]:
        return frozenset(token for token, piece in enumerate(self.pieces) if b"\n" in piece)

    def token_named(self, *names: str) -> int | None:
        """Return the id of the first of these names that is a token."""
        return next((t for t in map(self._backend.token_to_id, names) if t is not None), None)

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the tokens' text, special ones included. A partial character becomes U+FFFD."""
        return self._to_bytes(tokens).decode(errors="replace")

    def encode_verbatim(self, text: str) -> list[int]:
        """Return tokens that decode to exactly this text, with no prefix space or special token."""
        wanted = text.encode(errors="replace")
        for lead in ("", _SEPARATOR):
            tokens = self.encode(lead + wanted.decode(), False, parse_special=False)
            while lead and len(self._to_bytes(tokens)) > len(wanted):
                del tokens[0]
            if self._to_bytes(tokens) == wanted:
                return tokens
        # The tokenizer normalizes this text, so it is spelled byte by byte.
        return [self._byte_tokens[byte] for byte in wanted if byte in self._byte_tokens]

    def encode(self, text: str, add_special_tokens: bool, parse_special: bool = True) -> list[int]:
        literal = not parse_special and any(name in text for name in self._special_by_text)
        backend = self._literal_backend if literal else self._backend
        try:
            text.encode()
            # Unlike `encode`, this releases the GIL, which the engine needs between steps.
            [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except UnicodeEncodeError as error:
            message = f"the prompt is not valid Unicode text: see character {error.start}"
            raise RequestError(message, param="prompt") from None
        except Exception as error:  # The library raises nothing more specific.
            raise RequestError(f"cannot tokenize the prompt: {first_line(error)}") from None
        return list(encoding.ids)

    def frame(self, pair: bool) -> Frame:
        """Find what `add_special_tokens` adds, by encoding the shortest of texts."""
        encoding = self._backend.encode("a", "a" if pair else None)
        ids, types = encoding.ids, encoding.type_ids
        own = [at for at, added in enumerate(encoding.special_tokens_mask) if not added]
        if not own:
            raise ModelError("the model's tokenizer is damaged: it drops the text 'a'")
        each = len(own) // 2 if pair else len(own)
        between = ids[own[each - 1] + 1 : own[each]] if pair else []
        second = types.index(1) - each if pair and 1 in types else None
        return Frame(ids[: own[0]], between, ids[own[-1] + 1 :], second)

    def encode_chat_pieces(self, pieces: Sequence[str], add_special_tokens: bool) -> list[int]:
        """Encode a chat prompt piece by piece, so that no token spans two pieces."""
        tokens = self._encode_chat_opening(pieces[0], add_special_tokens)
        for piece in pieces[1:]:
            own = self.encode(piece, False)
            if self._to_bytes(own[:1]).startswith(b" ") and not piece.startswith(" "):
                separator = self.encode(_SEPARATOR, False)
                separated = self.encode(_SEPARATOR + piece, False)
                if separated[: len(separator)] == separator:
                    own = separated[len(separator) :]
            tokens += own
        return tokens

    def _encode_chat_opening(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encode a chat's first piece with exactly one BOS, even if the template writes none."""
        if self.chat_start is None:
            return self.encode(text, add_special_tokens)
        tokens, spelled = self.encode(text, False), self.decode([self.chat_start])
        if tokens[:1] == [self.chat_start]:
            return tokens
        # The template may indent it, or the file may type it as a token that no text parses to.
        if (unindented := text.lstrip()).startswith(spelled):
            tokens = self.encode(unindented.removeprefix(spelled), False)
        return [self.chat_start, *tokens]

    def _to_bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    @cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        """A copy that encodes special tokens as text, since threads share a back end's settings."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}


def set_bos_and_eos(backend: tokenizers.Tokenizer, start: int | None, end: int | None) -> None:
    """Set the tokens that `add_special_tokens` puts before and after a text."""
    given = {name: token for name, token in (("BOS", start), ("EOS", end)) if token is not None}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[part for part in ("BOS", "$A", "EOS") if part in ("$A", *given)],
        special_tokens=list(given.items()),
    )


def _check_encodes(backend: tokenizers.Tokenizer) -> None:
    """Refuse a tokenizer that fails only in use, by a Rust panic that is not an `Exception`."""
    try:
        backend.encode("")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"the model's tokenizer is damaged: {first_line(error)}") from None


def _pieces_of(backend: tokenizers.Tokenizer, added: Mapping[int, str]) -> list[bytes]:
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
        return text.translate(BYTE_BY_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:
        return text.encode()


def _decode_sentencepiece(text: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace(SENTENCEPIECE_SPACE, " ").encode()
