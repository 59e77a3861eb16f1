"""Text to token ids, and token ids to bytes."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

import tokenizers
import xxhash

from outrider.api.errors import ModelError, RequestError, first_line
from outrider.text.markers import MARKERS
from outrider.text.marks import with_turn_ends
from outrider.text.pieces import pieces_of

# The library's own thread pool would compete with the kernels for cores.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# No vocabulary joins this to what follows it, so it can take the space that is put in front.
_FENCE = "\x02"


class Tokenizer:
    """
    Attributes:
        pieces: The bytes of each token. A token may hold only a part of a character.
        added: Tokens outside the learned vocabulary, such as a chat format's markers.
        special: Those of them that a reply's text leaves out.
        end_tokens: Those that end a reply.
        named_tokens: `bos_token` and its kin, for the chat template.
        tool_template: What some models have in place of `chat_template` when there are tools.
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
        _try_out(backend)
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.pieces = pieces_of(backend, {index: token.content for index, token in added.items()})
        self.added = frozenset(added)
        self.special = frozenset(
            index
            for index, token in added.items()
            if token.special and token.content not in MARKERS
        )
        self._special_by_text = {added[index].content: index for index in self.special}
        self.added_by_text = {token.content: index for index, token in added.items()}
        self.end_tokens = with_turn_ends(end_tokens, self.added_by_text)
        self.named_tokens = named_tokens
        self.chat_template, self.tool_template = chat_template, tool_template
        self.chat_start = chat_start
        self.longest_piece = max(map(len, self.pieces))

    def digest(self) -> str:
        """A hash of everything that decides a text's tokens and a reply's end."""
        settings = sorted(self.end_tokens), sorted(self.named_tokens.items()), self.chat_start
        return xxhash.xxh3_64_hexdigest(f"{self._backend.to_str()} {settings!a}".encode())

    def special_tokens_among(self, strings: Iterable[str]) -> list[int]:
        tokens = (self._special_by_text.get(string) for string in strings)
        return [token for token in tokens if token is not None]

    @cached_property
    def message_ends(self) -> frozenset[int]:
        """The tokens with which chat templates close one message or open the next."""
        return self.special.union(self.end_tokens)

    @cached_property
    def line_ends(self) -> frozenset[int]:
        return frozenset(token for token, piece in enumerate(self.pieces) if b"\n" in piece)

    def token_named(self, *names: str) -> int | None:
        """The first of these that is a token."""
        return next((t for t in map(self._backend.token_to_id, names) if t is not None), None)

    def decode(self, tokens: Iterable[int]) -> str:
        """Special tokens included. Part of a character becomes U+FFFD."""
        return self._spelled(tokens).decode(errors="replace")

    def encode_verbatim(self, text: str) -> list[int]:
        """Tokens that spell just this text: with no space put in front, and none special."""
        wanted = text.encode(errors="replace")
        for lead in ("", _FENCE):
            tokens = self.encode(lead + wanted.decode(), False, parse_special=False)
            while lead and len(self._spelled(tokens)) > len(wanted):
                del tokens[0]
            if self._spelled(tokens) == wanted:
                return tokens
        # The tokenizer normalizes this text, so it is spelled byte by byte.
        return [self._byte_tokens[byte] for byte in wanted if byte in self._byte_tokens]

    def encode(self, text: str, add_special_tokens: bool, parse_special: bool = True) -> list[int]:
        literal = not parse_special and any(name in text for name in self._special_by_text)
        backend = self._literal_backend if literal else self._backend
        try:
            text.encode()
            # Unlike `encode`, this lets go of the GIL, which the engine needs between passes.
            [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except UnicodeEncodeError as error:
            message = f"the prompt is not valid Unicode text: see character {error.start}"
            raise RequestError(message, param="prompt") from None
        except Exception as error:  # the library raises nothing more specific
            raise RequestError(f"cannot tokenize the prompt: {first_line(error)}") from None
        return list(encoding.ids)

    def encode_apart(self, pieces: Sequence[str], add_special_tokens: bool) -> list[int]:
        """A chat's prompt, in which no token may reach from one piece into the next."""
        tokens = self._encode_chat_opening(pieces[0], add_special_tokens)
        for piece in pieces[1:]:
            own = self.encode(piece, False)
            if self._spelled(own[:1]).startswith(b" ") and not piece.startswith(" "):
                fenced, fence = self.encode(_FENCE + piece, False), self.encode(_FENCE, False)
                own = fenced[len(fence) :] if fenced[: len(fence)] == fence else own
            tokens += own
        return tokens

    def _encode_chat_opening(self, text: str, add_special_tokens: bool) -> list[int]:
        """The start token comes exactly once, from the template or else from here."""
        if self.chat_start is None:
            return self.encode(text, add_special_tokens)
        tokens, spelled = self.encode(text, False), self.decode([self.chat_start])
        if tokens[:1] == [self.chat_start]:
            return tokens
        # The template may indent it, or the file may type it as a token that no text parses to.
        if (unindented := text.lstrip()).startswith(spelled):
            tokens = self.encode(unindented.removeprefix(spelled), False)
        return [self.chat_start, *tokens]

    def _spelled(self, tokens: Iterable[int]) -> bytes:
        return b"".join([self.pieces[token] for token in tokens])

    @cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        """A copy, because the setting belongs to the tokenizer and threads share that."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}


def enclose_texts(backend: tokenizers.Tokenizer, start: int | None, end: int | None) -> None:
    """Set the tokens that `add_special_tokens` puts before and after a text."""
    given = {name: token for name, token in (("BOS", start), ("EOS", end)) if token is not None}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[part for part in ("BOS", "$A", "EOS") if part in ("$A", *given)],
        special_tokens=list(given.items()),
    )


def _try_out(backend: tokenizers.Tokenizer) -> None:
    """Some faults show only in use, as a Rust panic, which is not even an `Exception`."""
    try:
        backend.encode("")
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise ModelError(f"the model's tokenizer is damaged: {first_line(error)}") from None
