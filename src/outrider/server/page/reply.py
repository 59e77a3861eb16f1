"""The web UI's dialect: a reply as spans of text, each with the drafter of its token."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from outrider.api.errors import RequestError
from outrider.api.params import with_changes
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.origins import Rejected, Span
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import GenerateRequest
from outrider.server.dialects.base import Defaults, Json, Writer
from outrider.server.dialects.body import ListOf
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import SamplingBody


class ReplyBody(SamplingBody):
    """Answer `messages` or continue a `prompt`.

    Lookup drafts from earlier replies with the same salt, and this route spells out drafts. So
    its salts must be long, and are kept apart from those of the API, which may be easy to guess.
    A race names a `replica`, so that both its runs are timed on the same one.
    """

    messages: ListOf[Json] | None = None
    prompt: str | None = None
    cache_salt: Annotated[str, Field(min_length=32)]
    replica: int | None = None

    def to_request(self, defaults: Defaults) -> GenerateRequest:
        if (self.messages is None) == (self.prompt is None):
            raise RequestError("give either messages or a prompt", "messages")
        prompt = Conversation(messages=self.messages or []) if self.prompt is None else self.prompt
        request = self._request([prompt], defaults, report_drafts=True)
        salt = f"page:{hashlib.sha256(ascii(self.cache_salt).encode()).hexdigest()}"
        return replace(
            request, params=with_changes(request.params, cache_salt=salt), replica=self.replica
        )

    def writer(self, generation: Generation) -> "ReplyWriter":
        return ReplyWriter(generation)


class ReplyWriter(Writer):
    """Stamps each event with the time, so that a replay shows the server's speed alone."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._started = time.perf_counter()

    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json:
        return self.events(replies[0])[0]

    def events(self, output: RequestOutput) -> list[Json]:
        event = {
            "seconds": time.perf_counter() - self._started,
            "tokens": output.token_ids,
            "spans": [*map(self._span, output.spans)],
            "finish": output.finish,
        }
        totals = self.generation.totals
        return [event | totals.report() if output.last and totals else event]

    def _span(self, span: Span) -> Json:
        return {
            "kind": span.kind,
            "text": span.text,
            "position": span.origin.position,
            "drafter": span.origin.drafter,
            "rejected": [*map(self._rejected, span.origin.rejected)],
        }

    def _rejected(self, run: Rejected) -> Json:
        """Describe rejected drafts, hiding a custom drafter's, which may quote private text."""
        is_custom = self.generation.frontend.drafters.get(run.drafter, "custom") == "custom"
        return {"drafter": run.drafter, "text": None if is_custom else run.text}
