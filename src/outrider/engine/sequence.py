"""One choice's text so far, and the rules by which it grows and ends."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import replace

from outrider.api.results import Chunk, FinishReason, Stats, TokenLogprob
from outrider.backends.model_runner import Draws
from outrider.engine.request import Ending, EngineOutput, EngineRequest, Failure, Listener
from outrider.sampling.logprobs import token_logprob
from outrider.sampling.sampler import Sampler, require_finite
from outrider.sampling.thinking import Thinking
from outrider.speculation.drafters.interface import Subject
from outrider.speculation.step import DraftToken
from outrider.speculation.track import Track
from outrider.system.arrays import FloatArray
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer
from outrider.worker.model_worker import ModelWorker

_ids = itertools.count()


class Request:
    """
    Attributes:
        tokens: The prompt and the committed reply. `state` has computed a part of them.
        followers: The job's other choices, which wait for this one to compute the prompt.
        cached_tokens: Those of the prompt that the prefix cache spared it.
        drafts: Those verified in its latest step, if the job has them reported.
        held_logits: The row for its next token, while it waits for its grammar's worker.
    """

    def __init__(
        self,
        job: EngineRequest,
        listener: Listener,
        tokenizer: Tokenizer,
        worker: ModelWorker,
        draws: Draws,
        choice: int = 0,
        index: int = 0,
    ) -> None:
        params, options = job.params, job.options
        self.job, self.listener = job, listener
        self.tokens = list(job.prompt)
        boundaries = job.boundaries(self.tokens, tokenizer)
        self.state = worker.new_state(params.cache_salt, boundaries)
        self.state.expect_return(len(job.prompt))
        self.followers: list[Request] = []
        self.cached_tokens = 0
        self.drafts: Sequence[DraftToken] = ()
        self.held_logits: FloatArray | None = None
        self.cancelled = False
        self.finish_reason: FinishReason | None = None

        context = worker.capacity.positions
        self.max_length = min(context, len(job.prompt) + int(params.max_tokens or context))
        if options.max_length and options.max_length > len(job.prompt):
            self.max_length = min(self.max_length, options.max_length)
        self.sampler = Sampler(
            params,
            job.prompt,
            worker.vocab_size,
            _end_tokens(job, tokenizer, worker.vocab_size),
            draws,
            options=options,
            choice=choice,
            bans=job.bans,
            pieces=tokenizer.pieces,
            constraint=job.constraints[choice] if job.constraints else None,
            thinking=Thinking(job.thinking, tokenizer.pieces) if job.thinking else None,
        )
        subject = Subject(
            id=next(_ids),
            tokens=self.tokens,
            state=self.state,
            prompt_length=len(job.prompt),
            max_length=self.max_length,
            sampler=self.sampler,
            prediction=job.prediction,
            cache_salt=params.cache_salt,
            boundaries=boundaries,
            drafter_salt=job.drafter_salt,
            has_unique_salt=job.has_unique_replies,
            reuses_prefix=options.reuse_prefix,
        )
        self.track = Track(subject, tokenizer.pieces, speculates=params.speculation != "off")
        self._index, self._pieces = index, tokenizer.pieces
        self._detokenizer = Detokenizer(tokenizer, job.stops, options, job.marks)
        self._prompt_logprobs: list[TokenLogprob] = []
        self._furthest = 0
        self._created_at = self._first_token_at = time.perf_counter()
        self._admitted_at: float | None = None

    @property
    def uncomputed(self) -> int:
        """One while decoding; more in prefill, and after a preemption."""
        return len(self.tokens) - self.state.length

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.job.prompt)

    @property
    def useful_drafts(self) -> int:
        """Every step ends with a token of the target's own, so the last needs no draft.

        Nor can a draft be verified past the length at which its RoPE factors change.
        """
        return min(self.max_length - 1, self.state.longest) - len(self.tokens)

    @property
    def scores_prompt(self) -> bool:
        """Whether it needs the logits of every row that it runs."""
        return self.job.options.prompt_logprobs is not None and not self.generated

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the cache. The last must run, for its logits."""
        if self.scores_prompt:
            return len(self._prompt_logprobs)
        if self.job.options.reuse_prefix or self.generated:
            return len(self.tokens) - 1
        return self._furthest

    def choose_factors(self) -> None:
        """Those for the next logits that it needs, which may be to score a token of its prompt."""
        context = len(self._prompt_logprobs) + 1 if self.scores_prompt else len(self.tokens)
        self.state.choose_factors(self.tokens, context)

    def skip_cached(self) -> None:
        self._admitted_at = self._admitted_at or time.perf_counter()
        self.state.reuse(self.tokens, self.reusable)
        if not self.generated:
            self.cached_tokens += max(self.state.length - self._furthest, 0)
            self._furthest = max(self._furthest, self.state.length)

    def note_prefill(self, logits: FloatArray) -> None:
        """Its prompt's last rows have just run, and these are their logits, if it asked."""
        self._furthest = max(self._furthest, self.state.length)
        alternatives, scores = self.job.options.prompt_logprobs, self._prompt_logprobs
        for following, row in enumerate(logits, start=self.state.length - len(logits) + 1):
            if alternatives is not None and len(scores) < following < len(self.tokens):
                require_finite(row)
                scores.append(
                    token_logprob(row, self.tokens[following], alternatives, self._pieces)
                )

    def foresee(self, drafts: int) -> None:
        """The next pass gives it logits to sample from, and a first token to its followers."""
        self.sampler.foresee(1 + drafts)
        if not self.generated:
            for follower in self.followers:
                follower.sampler.foresee(1)

    def follow(self, leader: "Request") -> None:
        """Take over what the leader learned from the prompt."""
        self.cached_tokens, self._admitted_at = leader.cached_tokens, leader._admitted_at
        self._prompt_logprobs = leader._prompt_logprobs

    def accept(self, logits: FloatArray, draft: Sequence[int]) -> Chunk:
        """Sample row after row for as long as the draft guessed the sample.

        Row i follows draft token i - 1, and is sampled only once that token is committed.
        So penalties, grammars and stop rules see exactly what they see in plain decoding.
        If its grammar is late, the chunk ends early, perhaps empty, and the next row is held.
        """
        start, text, logprobs = len(self.tokens), "", list[TokenLogprob]()
        alternatives = self.job.params.logprobs
        if not self.generated:
            self._first_token_at = time.perf_counter()
        if self.job.options.prompt_only:
            self.finish_reason = "length"
            return Chunk(text="", token_ids=(), logprobs=(), finish_reason="length")
        try:
            for row, guess in zip(logits, [*draft, None], strict=True):
                if (token := self.sampler.sample(row)) is None:
                    self.held_logits = row
                    break
                self.held_logits = None
                text += self._commit(token)
                if alternatives is not None:
                    logprobs.append(token_logprob(row, token, alternatives, self._pieces))
                if token != guess or self.finish_reason:
                    break
        finally:
            # The last token has to run for the next logits, unless those are held.
            computed = len(self.tokens) - (self.held_logits is None)
            self.state.rewind(min(self.state.length, computed))
        if self.finish_reason:
            self.track.subject.finished = True
            self.track.subject.boundaries.end_reply()
        return Chunk(
            text=text + (self._detokenizer.flush() if self.finish_reason else ""),
            token_ids=tuple(self.tokens[start:]),
            logprobs=tuple(logprobs),
            finish_reason=self.finish_reason,
        )

    def release_grammar(self) -> None:
        if self.sampler.constraint:
            self.sampler.constraint.release()

    def report(self, outcome: Chunk | Failure) -> None:
        self.listener(self._update(outcome) if isinstance(outcome, Chunk) else outcome)

    def _update(self, chunk: Chunk) -> EngineOutput:
        update = EngineOutput(self._index, chunk, drafts=self.drafts)
        if self.generated == len(chunk.token_ids):
            update.prompt_logprobs = self._prompt_logprobs
        if chunk.finish_reason:
            update.ending = self._ending()
            update.chunk = replace(chunk, stats=update.ending.stats)
        return update

    def _ending(self) -> Ending:
        decoding, tally = time.perf_counter() - self._first_token_at, self.track.tally
        stats = Stats(
            prompt_tokens=len(self.job.prompt),
            completion_tokens=self.generated,
            drafted_tokens=tally.drafted.total(),
            accepted_tokens=tally.accepted.total(),
            prefill_seconds=self._first_token_at - self._created_at,
            decode_seconds=decoding if self.generated > 1 else 0.0,
            speculation=tally.stats(),
            cached_tokens=self.cached_tokens,
        )
        return Ending(
            stats=stats,
            stop_string=self._detokenizer.stop_string,
            reasoning_tokens=self.sampler.thinking.tokens if self.sampler.thinking else 0,
            queue_seconds=(self._admitted_at or self._created_at) - self._created_at,
        )

    def _commit(self, token: int) -> str:
        self.tokens.append(token)
        if token in self.sampler.end_tokens:
            self.finish_reason = "stop"
            return self._detokenizer.end_at(token)
        text = self._detokenizer.push(token, may_stop=self.generated >= self.job.params.min_tokens)
        constraint = self.sampler.constraint
        if self._detokenizer.stop_string or (constraint and constraint.complete):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        return text


def _end_tokens(job: EngineRequest, tokenizer: Tokenizer, vocab_size: int) -> set[int]:
    params = job.params
    model_ends = () if params.ignore_eos and not job.constraints else tokenizer.end_tokens
    # A special token prints nothing, so a stop string that spells one stops at its id.
    ends = (*model_ends, *params.stop_token_ids, *tokenizer.special_tokens_among(params.stop))
    return {token for token in ends if 0 <= token < vocab_size}
