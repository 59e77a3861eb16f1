"""Streams a reply. Its answer alone goes to standard output, and all else to standard error."""

import contextlib
import sys
from collections.abc import Generator, Iterable

from outrider.api.errors import printable
from outrider.api.results import Chunk, join_chunks
from outrider.cli.terminal.closing import closing_line, stopped_line
from outrider.cli.terminal.legend import Legend
from outrider.cli.terminal.screen import DIM, Phrase, Screen
from outrider.frontend.origins import Span
from outrider.frontend.outputs import RequestOutput
from outrider.service.service import Service


class ReplyPrinter:
    def __init__(self, service: Service) -> None:
        self._service, self._legend = service, Legend(service.drafters)
        self._answers, self._notes = Screen(sys.stdout), Screen(sys.stderr)
        self._is_reasoning = False

    def introduce(self) -> None:
        """Print what is loaded, and what the tokens' styles will mean."""
        for line in self._service.summary():
            self.note(line)
        if self._answers.has_styles and self._notes.has_styles and (key := self._legend.line()):
            self._notes.write_line(key)

    def note(self, line: str) -> None:
        self._notes.write_line([Phrase(printable(line))])

    def show(self, reply: Generator[RequestOutput, None, None]) -> str:
        """Print a reply and return its answer. Any error also ends the line and the request."""
        chunks: list[Chunk] = []
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._finish, chunks)
                stack.callback(reply.close)
                for output in reply:
                    chunks.append(output.chunk)
                    self._write(output.spans)
        except KeyboardInterrupt:
            self._notes.write_line(stopped_line(sum(len(chunk.token_ids) for chunk in chunks)))
            raise
        completion = join_chunks(chunks)
        self._notes.write_line(closing_line(completion, self._legend))
        return completion.text

    def _write(self, spans: Iterable[Span]) -> None:
        for kind, text, origin in spans:
            if not text:
                continue
            style = self._legend.sample(origin.drafter).style
            self._mark_reasoning(kind == "reasoning")
            if kind == "reasoning":
                self._notes.write(text, DIM + style)
            else:
                self._answers.write(text, style)

    def _mark_reasoning(self, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self._is_reasoning = is_reasoning
            self._notes.write("[reasoning]\n" if is_reasoning else "\n[end of reasoning]\n", DIM)

    def _finish(self, chunks: list[Chunk]) -> None:
        self._answers.reset()
        self._mark_reasoning(False)
        if chunks:
            self._answers.write("\n")
