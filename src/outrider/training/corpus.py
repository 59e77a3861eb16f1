"""The text that a model has written, with its hidden states. It is cached, so training can resume.

The file is a series of records, each a length, a checksum and an `.npz` archive.
"""

import fcntl
import io
import json
import logging
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from outrider.api.errors import ConfigError
from outrider.system.disk_cache import CacheOrigin, note_of, require_room

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<QQ")
# The text leaves this much of the disk, for the head and for everything else.
_SPARE_DISK_BYTES = 1 << 30
# One transcript in this many is never trained on.
_HELD_OUT_EVERY = 16


@dataclass(frozen=True, eq=False)
class Transcript:
    """A prompt and its reply. Row i of each table belongs to the choice of the reply's token i.

    Attributes:
        states: The target's hidden states at the head's auxiliary layers, side by side.
        top_tokens, top_logprobs: The tokens that the target thought likeliest.
    """

    prompt: NDArray[np.int32]
    reply: NDArray[np.int32]
    states: NDArray[np.float16]
    top_tokens: NDArray[np.int32]
    top_logprobs: NDArray[np.float16]

    @property
    def size(self) -> int:
        return sum(table.nbytes for table in vars(self).values())


class Corpus:
    """The latest transcripts that fit in `max_bytes`. While it is open, its file is locked.

    `private_prompts` counts the user's own prompts. Of only a few, none is held out.
    """

    def __init__(
        self, path: Path, source: CacheOrigin, max_bytes: int, private_prompts: int = 0
    ) -> None:
        self._holds_out_private = private_prompts >= _HELD_OUT_EVERY
        self.max_bytes, self.size, self.added_bytes = max_bytes, 0, 0
        self._transcripts: deque[Transcript] = deque()
        self._private: set[Transcript] = set()
        self._is_stored = True
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        self._file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise ConfigError(f"another process is already training {source.name}") from None
        note_of(path).write_text(json.dumps(source))
        for transcript in self._read():
            self._keep(transcript)

    def __iter__(self) -> Iterator[Transcript]:
        return iter(self._transcripts)

    @property
    def tokens(self) -> int:
        return sum(len(transcript.reply) for transcript in self)

    def split(self) -> tuple[list[Transcript], list[Transcript]]:
        """Return the transcripts to train on, and those held out, which share no prompt."""
        eligible = (each for each in self if self._holds_out_private or each not in self._private)
        held_out = {each: None for each in eligible if each.prompt.sum() % _HELD_OUT_EVERY == 0}
        return [each for each in self if each not in held_out], list(held_out)

    def add(self, transcript: Transcript, private: bool) -> None:
        """Add a transcript. A `private` one has a user's text, and stays off the disk."""
        self._keep(transcript)
        self.added_bytes += transcript.size
        if private:
            self._private.add(transcript)
        elif self._is_stored:
            try:
                self._store(transcript)
            except OSError as error:
                logger.warning("Later text is not kept for resuming: %s", error)
                self._is_stored = False

    def close(self) -> None:
        self._file.close()

    def _keep(self, transcript: Transcript) -> None:
        self._transcripts.append(transcript)
        self.size += transcript.size
        while self.size > self.max_bytes:
            self._private.discard(oldest := self._transcripts.popleft())
            self.size -= oldest.size

    def _store(self, transcript: Transcript) -> None:
        require_room(_SPARE_DISK_BYTES)
        if self._file.tell() < 2 * self.max_bytes:
            self._write(transcript)
            return
        self._file.truncate(0)
        for kept in self:
            if kept not in self._private:
                self._write(kept)

    def _write(self, transcript: Transcript) -> None:
        np.savez(archive := io.BytesIO(), **vars(transcript))
        record = archive.getvalue()
        self._file.write(_HEADER.pack(len(record), xxhash.xxh3_64_intdigest(record)) + record)

    def _read(self) -> Iterator[Transcript]:
        """Yield the stored transcripts, and cut the file off at the first that is damaged."""
        size, start = self._file.seek(0, io.SEEK_END), self._file.seek(0)
        while start < size:
            length, checksum = _HEADER.unpack(self._file.read(_HEADER.size).ljust(_HEADER.size))
            record = self._file.read(min(length, size - start))
            if xxhash.xxh3_64_intdigest(record) != checksum:
                logger.warning("Dropping the damaged end of %s", self._file.name)
                self._file.truncate(start)
                break
            yield Transcript(**np.load(io.BytesIO(record)))
            start = self._file.tell()
        self._file.seek(0, io.SEEK_END)
