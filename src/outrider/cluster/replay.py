"""Joins the runs of a replayed request into one stream, which repeats and skips nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from outrider.api.errors import EngineError
from outrider.sequence.request import EngineOutput, EngineRequest


@dataclass
class ReplayedReply:
    """Records what was sent of one choice, and how much of that the present run has repeated."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    characters: int = 0
    ended: bool = False
    run_tokens: int = 0
    run_characters: int = 0

    def unsent(self, output: EngineOutput) -> EngineOutput | None:
        """Return the part of an output that has not been sent, checking that the rest matches."""
        if output.progress:
            return None if self.tokens else output
        chunk, start = output.chunk, self.run_tokens
        old_tokens, old_characters = len(self.tokens) - start, self.characters - self.run_characters
        self.run_tokens += len(chunk.token_ids)
        self.run_characters += len(chunk.text)
        logprobs = [entry.logprob for entry in chunk.logprobs]
        if old_tokens:
            known = self.tokens[start : self.run_tokens], self.logprobs[start : self.run_tokens]
            behind = old_tokens >= len(chunk.token_ids)
            again = list(chunk.token_ids[:old_tokens]), logprobs[:old_tokens]
            if again != known or (behind and output.ending):
                raise EngineError("a replica was lost, and another did not repeat its reply")
            if behind:
                return None
            chunk = replace(
                chunk,
                text=chunk.text[old_characters:],
                token_ids=chunk.token_ids[old_tokens:],
                logprobs=chunk.logprobs[old_tokens:],
            )
            drafts = output.drafts[old_tokens:]
            output = replace(output, chunk=chunk, prompt_logprobs=(), drafts=drafts)
        self.tokens += chunk.token_ids
        self.logprobs += logprobs[old_tokens:]
        self.characters, self.ended = self.run_characters, output.ending is not None
        return output


class ReplayFilter:
    def __init__(self, requests: Sequence[EngineRequest]) -> None:
        self.unfinished = sum(request.options.choices for request in requests)
        self.replies = [ReplayedReply() for _ in range(self.unfinished)]

    def rewind(self) -> None:
        """Expect the outputs of a new run, from its beginning."""
        for reply in self.replies:
            reply.run_tokens = reply.run_characters = 0

    def unsent(self, outputs: Sequence[EngineOutput]) -> list[EngineOutput]:
        fresh = []
        for output in outputs:
            reply = self.replies[output.index]
            if not reply.ended and (new := reply.unsent(output)):
                fresh.append(new)
                self.unfinished -= reply.ended
        return fresh
