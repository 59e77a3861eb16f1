"""Keeps responses in memory, for later requests with the same API key to read or continue."""

import threading
from collections import Counter, OrderedDict, defaultdict
from typing import NamedTuple

MAX_STORED_BYTES = 128 << 20
# What Python takes for an entry beside its text.
_ENTRY_BYTES = 512


class StoredResponse(NamedTuple):
    """Holds JSON: the response, and the list of all its input items, earlier turns included.

    So it can be continued even when the responses before it are gone.
    """

    response: bytes
    input: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.input) + _ENTRY_BYTES


class ResponseStore:
    """When it is full, the key that holds the most loses what it used least recently.

    Keys are known by their numbers. Any thread may use it.
    """

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._entries = defaultdict[int | None, OrderedDict[str, StoredResponse]](OrderedDict)
        self._bytes = Counter[int | None]()

    def get(self, key: int | None, response_id: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._entries[key].get(response_id):
                self._entries[key].move_to_end(response_id)
            return stored

    def put(self, key: int | None, response_id: str, stored: StoredResponse) -> None:
        with self._lock:
            self._entries[key][response_id] = stored
            self._bytes[key] += stored.size
            while self._bytes.total() > self._max_bytes:
                [(fullest, _)] = self._bytes.most_common(1)
                self._bytes[fullest] -= self._entries[fullest].popitem(last=False)[1].size

    def delete(self, key: int | None, response_id: str) -> None:
        with self._lock:
            if stored := self._entries[key].pop(response_id, None):
                self._bytes[key] -= stored.size
