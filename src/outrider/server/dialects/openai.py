"""What OpenAI's completions and chat completions have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from outrider.api.errors import RequestError
from outrider.api.results import PREDICTION, TokenLogprob
from outrider.frontend.outputs import RequestOutput
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.server.dialects.base import Defaults, Json, Writer, described_progress, new_id
from outrider.server.dialects.body import RequestModel
from outrider.server.dialects.generation import Generation, Totals
from outrider.server.dialects.sampling import Alternatives, ChoiceCount, SamplingBody


class StreamOptions(RequestModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiBody(SamplingBody):
    n: ChoiceCount | None = None
    best_of: ChoiceCount | None = None
    prompt_logprobs: Alternatives | None = None
    stream_options: StreamOptions | None = None

    def _request_with_choices(
        self,
        prompts: Sequence[AnyPrompt],
        defaults: Defaults,
        logprobs: int | None,
        prompt_logprobs: int | None,
        post_sampling_probs: bool = False,
    ) -> GenerateRequest:
        wanted = self.n or 1
        made = self.best_of or wanted
        if made < wanted:
            raise RequestError(f"best_of must be at least n, which is {wanted}", "best_of")
        if made > wanted and self.stream:
            reason = "the best are known only at the end"
            raise RequestError(f"best_of above n cannot be streamed: {reason}", "best_of")
        best = wanted if made > wanted else None
        return self._request(
            prompts,
            defaults,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            choices=made,
            best=best,
            post_sampling_probs=post_sampling_probs,
        )


class OpenAiWriter(Writer):
    terminator = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, generation: Generation, body: OpenAiBody) -> None:
        super().__init__(generation)
        self._stream_options = body.stream_options or StreamOptions()
        self._lists_prompt_logprobs = body.prompt_logprobs is not None
        self._prompt_tokens = sum(len(request.prompt) for request in generation.engine_requests)
        self._streamed_tokens = 0
        self._header = {
            "id": new_id(self.id_prefix),
            "created": self.created,
            "model": self.generation.model_name,
            "system_fingerprint": self.generation.frontend.fingerprint,
        }

    def whole(self, replies: Sequence[RequestOutput], totals: Totals) -> Json:
        choices = [self._choice(reply, whole=True) for reply in replies]
        closing = {"usage": _usage(totals)} | totals.report()
        return self._header | {"object": self.whole_object, "choices": choices} | closing

    def events(self, output: RequestOutput) -> list[Json]:
        self._streamed_tokens += len(output.token_ids)
        if not (output.parts or output.logprobs or output.finish or output.first):
            return []
        events = [self._event([self._choice(output, whole=False)])]
        if output.last and (totals := self.generation.totals):
            if self._stream_options.include_usage:
                events.append(self._event([]) | {"usage": _usage(totals)})
            events[-1] |= totals.report()
        return events

    def progress_events(self, output: RequestOutput) -> list[Json]:
        return [self._event([self._choice(output, whole=False)]) | described_progress(output)]

    def _event(self, choices: list[Json]) -> Json:
        event: Json = {**self._header, "object": self.chunk_object, "choices": choices}
        if self._stream_options.continuous_usage_stats:
            event["usage"] = _counts(self._prompt_tokens, self._streamed_tokens)
        elif self._stream_options.include_usage:
            event["usage"] = None
        return event

    def _choice(self, output: RequestOutput, whole: bool) -> Json:
        content = self._content(output, whole)
        choice = {"index": output.index, "finish_reason": output.finish, **content}
        if output.first and self._lists_prompt_logprobs:
            choice["prompt_logprobs"] = [None, *map(_by_id, output.prompt_logprobs)]
        return choice

    @abstractmethod
    def _content(self, output: RequestOutput, whole: bool) -> Json: ...


def _by_id(entry: TokenLogprob) -> Json:
    """Describe a prompt token as vLLM does. It has a rank only if it is among the likeliest."""
    ranked = [(entry, None), *((each, rank) for rank, each in enumerate(entry.top, start=1))]
    return {
        str(each.token_id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.token}
        for each, rank in ranked
    }


def _counts(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def _usage(totals: Totals) -> Json:
    predicted = totals.drafts_of(PREDICTION)
    return _counts(totals.prompt_tokens, totals.completion_tokens) | {
        "prompt_tokens_details": {"cached_tokens": totals.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": totals.reasoning_tokens,
            "accepted_prediction_tokens": predicted.accepted,
            "rejected_prediction_tokens": predicted.drafted - predicted.accepted,
        },
    }
