"""One generation request, from its body to the end of its reply, in any dialect."""

from dataclasses import replace

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from outrider.frontend.requests import GenerateRequest
from outrider.server.admission import AdmissionSlot
from outrider.server.body import parse_body
from outrider.server.dialects.base import GenerationBody
from outrider.server.gate import Visit, visit_of
from outrider.server.model_names import require_served
from outrider.server.privacy import isolated
from outrider.server.site import Site
from outrider.server.transport import Responder, unless_disconnected


class Exchange(Response):
    """It is the response, so that its place in the queue lasts as long as its stream."""

    def __init__(self, site: Site, shape: type[GenerationBody]) -> None:
        super().__init__()
        self._site, self._shape = site, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        responder, visit = Responder(scope, receive, send), visit_of(scope)
        with self._site.place() as place:
            data = await self._site.receive(Request(scope, receive), place)
            try:
                await unless_disconnected(receive, self._answer(data, place, responder, visit))
            except ClientDisconnect:
                if not responder.begun:
                    raise

    def _read(self, data: bytes, visit: Visit) -> tuple[GenerationBody, GenerateRequest]:
        model = self._site.frontend.model
        body = parse_body(data, self._shape, model.reasons)
        require_served(body.model, model.config)
        call = replace(body.call(model.defaults), size=len(data))
        return body, isolated(call, visit.key, body.end_user)

    async def _answer(
        self, data: bytes, place: AdmissionSlot, responder: Responder, visit: Visit
    ) -> None:
        body, call = await self._site.frontend.lanes.run(len(data), self._read, data, visit)
        place.hold_replies(call.replies)
        generation = await self._site.engines.generation(call)
        if self._site.settings.log_prompts:
            decode = generation.frontend.model.tokenizer.decode
            visit.notes["prompts"] = [decode(job.prompt) for job in generation.prepared.jobs]
        respond = responder.stream if body.stream else responder.whole
        try:
            await respond(generation, body.writer(generation))
        finally:
            if totals := generation.totals:
                visit.notes["prompt_tokens"] = totals.prompt_tokens
                visit.notes["cached_tokens"] = totals.cached_tokens
                visit.notes["completion_tokens"] = totals.completion_tokens
                visit.notes["tokens_per_step"] = round(totals.speculation.tokens_per_step, 2)
