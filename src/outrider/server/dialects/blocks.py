"""The writer for dialects whose reply is a list of blocks, each opened, extended and closed."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from outrider.api.results import TokenLogprob
from outrider.frontend.outputs import RequestOutput
from outrider.server.dialects.base import Json, Writer, new_id
from outrider.server.dialects.generation import Generation, Totals


@dataclass
class ContentBlock:
    """Holds one block of a reply. In a tool call, `name` is the tool and the text its arguments."""

    kind: Literal["text", "reasoning", "call"]
    index: int
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    deltas: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.deltas)

    @property
    def arguments(self) -> Any:
        """Return a call's parsed arguments, or none if it has only begun or was cut off."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return {}


class BlockWriter(Writer):
    framing = "named"

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.blocks: list[ContentBlock] = []
        self._unplaced_logprobs: list[TokenLogprob] = []

    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json:
        [reply] = replies
        self._block_events(reply)
        return self._finished(reply, totals)

    def events(self, output: RequestOutput) -> list[Json]:
        events = self._block_events(output)
        totals = self.generation.totals
        return events + self._last_events(output, totals) if output.last and totals else events

    def _block_events(self, output: RequestOutput) -> list[Json]:
        events: list[Json] = []
        self._unplaced_logprobs += output.logprobs
        for kind, text in output.parts:
            if kind == "call":
                events += self._open(ContentBlock(kind, len(self.blocks), name=text))
                continue
            if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
                events += self._open(ContentBlock(kind, len(self.blocks)))
            logprobs = self._take_logprobs() if kind == "text" else []
            self.blocks[-1].deltas.append(text)
            self.blocks[-1].logprobs += logprobs
            events += self._extended(self.blocks[-1], text, logprobs)
        if output.finish:
            events += [] if self.blocks else self._open(ContentBlock("text", 0))
            self.blocks[-1].logprobs += self._take_logprobs()
            is_unfinished_call = self.blocks[-1].kind == "call" and output.finish != "tool_calls"
            self.blocks[-1].cut_off = output.finish == "length" or is_unfinished_call
            events += self._closed(self.blocks[-1])
        return events

    def _open(self, block: ContentBlock) -> list[Json]:
        closing = self._closed(self.blocks[-1]) if self.blocks else []
        self.blocks.append(block)
        return closing + self._opened(block)

    def _take_logprobs(self) -> list[TokenLogprob]:
        taken, self._unplaced_logprobs = self._unplaced_logprobs, []
        return taken

    @abstractmethod
    def _opened(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _extended(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def _last_events(self, output: RequestOutput, totals: Totals) -> list[Json]: ...

    @abstractmethod
    def _finished(self, output: RequestOutput, totals: Totals) -> Json:
        """Return the whole reply, which `output` has just ended."""
