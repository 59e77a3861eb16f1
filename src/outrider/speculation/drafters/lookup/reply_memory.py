"""Earlier replies, kept apart by salt so that no user's text is drafted for another."""

from collections.abc import Sequence

from outrider.speculation.drafters.lookup.kernels.layout import GAP
from outrider.speculation.drafters.lookup.matcher import IndexedText

REPLY_MEMORY_BYTES = 32 << 20
MAX_TOKENS_PER_SALT = 1 << 18


class ReplyMemory:
    """Holds each salt's replies as one indexed text, and evicts the least recently used salt."""

    def __init__(self) -> None:
        self.by_salt: dict[str | None, IndexedText] = {}
        self._bytes = 0

    def remember(self, salt: str | None, reply: Sequence[int]) -> None:
        text = self._forget(salt) if salt in self.by_salt else IndexedText()
        half = MAX_TOKENS_PER_SALT // 2
        entry = [*reply, GAP][-half:]
        if text.length + len(entry) > MAX_TOKENS_PER_SALT:
            # Forgetting means indexing anew, so forget much and seldom.
            text = IndexedText(text.tokens[-half:])
        text.extend(entry)
        self.by_salt[salt] = text
        self._bytes += text.size_in_bytes
        while self._bytes > REPLY_MEMORY_BYTES:
            self._forget(next(iter(self.by_salt)))

    def _forget(self, salt: str | None) -> IndexedText:
        text = self.by_salt.pop(salt)
        self._bytes -= text.size_in_bytes
        return text
