"""One choice of a request: its tokens, its place in the KV cache, and the rules that end it."""

import itertools
import time
from collections import abc
from dataclasses import replace

from outrider.api.errors import EngineError
from outrider.api.results import Chunk, FinishReason, Stats, TokenLogprob
from outrider.backends.row_sampling import Sample, SamplingRun
from outrider.sampling.sampler import SampledRows, Sampler, require_token
from outrider.sampling.thinking import Thinking
from outrider.sequence.request import (
    DraftToken,
    Ending,
    EngineOutput,
    EngineRequest,
    Failure,
    Leaf,
    Listener,
    PrefillProgress,
)
from outrider.sequence.speculation_counts import SpeculationCounts
from outrider.sequence.text_mode import ModeTracker
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer
from outrider.worker.model_worker import ModelWorker

_ids = itertools.count()
_NO_TOKENS = Chunk(text="", token_ids=(), logprobs=())


class Sequence:
    """A prompt and one reply to it, from the queue to the last token.

    Drafters read a sequence and change nothing in it, except that a head may reserve more of its
    pages and write past the computed tokens.

    Attributes:
        tokens: The prompt and the committed reply. The list only ever grows.
        page_table: The target model's page table. While decoding, it holds all tokens but the last.
        boundaries: The positions up to which other requests may reuse those pages.
        max_length: The number of tokens, prompt included, at which the reply is cut off.
        followers: The request's other choices, which wait for this one to compute the prompt.
        cached_tokens: Prompt tokens that came from the prefix cache.
        held_logits: The logits for the next token, kept while a grammar's worker is late.
        reported_drafts: The draft tokens verified in the last step, if the request asks for them.
        fairness_credit: The seconds by which it is ahead of the speed that it is owed.
        drafter_error: Set when a drafter fails under `strict_drafters`, to end the request.
    """

    def __init__(
        self,
        request: EngineRequest,
        listener: Listener,
        tokenizer: Tokenizer,
        worker: ModelWorker,
        choice: int = 0,
        index: int = 0,
    ) -> None:
        params, options = request.params, request.options
        self.id, self.request, self.listener = next(_ids), request, listener
        self.tokens, self.prompt_length = list(request.prompt), len(request.prompt)
        self.boundaries = request.boundaries(self.tokens, tokenizer)
        self.page_table = worker.new_page_table(params.cache_salt, self.boundaries)
        self.page_table.mark_branch_point(self.prompt_length)
        self.followers: list[Sequence] = []
        self.cached_tokens = 0
        self.held_logits: SampledRows | None = None
        self.cancelled = False
        self.finish_reason: FinishReason | None = None
        self.failed = False

        context = worker.capacity.positions
        self.max_length = min(context, self.prompt_length + int(params.max_tokens or context))
        if options.max_length and options.max_length > self.prompt_length:
            self.max_length = min(self.max_length, options.max_length)
        self.sampler = Sampler(
            params,
            request.prompt,
            worker.vocab_size,
            _end_tokens(request, tokenizer, worker.vocab_size),
            options=options,
            choice=choice,
            bans=request.bans,
            pieces=tokenizer.pieces,
            constraint=request.constraints[choice] if request.constraints else None,
            thinking=Thinking(request.thinking, tokenizer.pieces) if request.thinking else None,
            repeats=request.repeats,
        )

        self.speculates = params.speculation != "off"
        self.drafter_salt = request.drafter_salt  # Hashes the prompt, off the engine's thread.
        self.mode_tracker = ModeTracker()
        self.speculation_counts = SpeculationCounts()
        self.reported_drafts: abc.Sequence[DraftToken] = ()
        self.fairness_credit = 0.0
        self.drafter_error: EngineError | None = None

        self._index, self._pieces = index, tokenizer.pieces
        self._detokenizer = Detokenizer(tokenizer, request.stops, options, request.control_tokens)
        self._prompt_logprobs: list[TokenLogprob] = []
        self._furthest_prefill, self._reported_prefill = 0, -1
        self._created_at = self._first_token_at = time.perf_counter()
        self._admitted_at: float | None = None

    @property
    def uncomputed(self) -> int:
        """Count the tokens that are not in the KV cache: one while decoding, more in prefill."""
        return len(self.tokens) - self.page_table.length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def has_whole_reply(self) -> bool:
        return self.finish_reason is not None and self.generated > 0

    @property
    def room_for_drafts(self) -> int:
        """Count the draft tokens that the next step could verify.

        Every step ends with a token of the target's own, so the reply's last token needs no draft.
        Drafts also stop where the pages run out, and at the length where the RoPE factors change.
        """
        return min(self.max_length - 1, self.page_table.longest, self.page_table.room) - len(
            self.tokens
        )

    @property
    def scores_prompt(self) -> bool:
        """Say whether prefill must give logits for every row, for the prompt's logprobs."""
        return self.request.options.prompt_logprobs is not None and not self.generated

    @property
    def reusable(self) -> int:
        """Count the tokens that may come from the prefix cache. The last must run, for logits."""
        if self.scores_prompt:
            return len(self._prompt_logprobs)
        if self.request.options.reuse_prefix or self.generated:
            return len(self.tokens) - 1
        return self._furthest_prefill

    def choose_rope_factors(self) -> None:
        """Pick the LongRoPE factors for the next logits, which may be those of a prompt token."""
        context = len(self._prompt_logprobs) + 1 if self.scores_prompt else len(self.tokens)
        self.page_table.choose_rope_factors(self.tokens, context)

    def skip_cached(self) -> None:
        """Take as much as possible from the prefix cache, and count the hits."""
        self._admitted_at = self._admitted_at or time.perf_counter()
        self.page_table.reuse(self.tokens, self.reusable)
        if not self.generated:
            self.cached_tokens += max(self.page_table.length - self._furthest_prefill, 0)
            self._note_progress()

    def plan_scoring(self, rows: int) -> SamplingRun:
        """Plan the logprobs of the prompt tokens that follow the next `rows` of prefill."""
        if (top := self.request.options.prompt_logprobs) is None:
            return []
        first = max(self.page_table.length, len(self._prompt_logprobs))
        tokens = self.tokens[first + 1 : self.page_table.length + rows + 1]
        return self.sampler.plan_scoring(first - self.page_table.length, tokens, top)

    def note_prefill(self, scores: abc.Iterable[Sample]) -> None:
        """Record a finished chunk of prefill, with the samples that `plan_scoring` asked for."""
        self._note_progress()
        self._prompt_logprobs += [self._logprob(require_token(score)) for score in scores]

    def follow(self, leader: "Sequence") -> None:
        """Take over the results of prefill from the choice that computed the prompt."""
        self.cached_tokens, self._admitted_at = leader.cached_tokens, leader._admitted_at
        self._prompt_logprobs = leader._prompt_logprobs

    def accept(
        self,
        rows: SampledRows,
        draft: abc.Sequence[int],
        leaves: abc.Sequence[tuple[Leaf, SampledRows]] = (),
    ) -> Chunk:
        """Commit sample after sample, for as long as each equals its draft token or a leaf.

        Stop rules are applied to each token in turn, exactly as in plain decoding.
        If the grammar is late, the chunk ends early, perhaps empty, and the next row is held.
        """
        start, text, logprobs = len(self.tokens), "", list[TokenLogprob]()
        if not self.generated:
            self._first_token_at = time.perf_counter()
        if self.request.options.prompt_only:
            self.finish_reason = "length"
            return replace(_NO_TOKENS, finish_reason="length")
        # Each draft token and leaf has a row, which is reached from its parent's by that token.
        edges = [*enumerate(draft), *((leaf.depth, leaf.draft.token) for leaf, _ in leaves)]
        children, index = {edge: row for row, edge in enumerate(edges, start=1)}, 0
        try:
            while True:
                if not (sample := self.sampler.sample(rows, index)):
                    self.held_logits = rows._replace(first=rows.first + index)
                    break
                self.held_logits = None
                text += self._commit(sample.token)
                if self.request.params.logprobs is not None:
                    logprobs.append(self._logprob(sample))
                if self.finish_reason or not (index := children.get((index, sample.token), 0)):
                    break
                if index > len(draft):
                    self.page_table.move(start - 1 + index, len(self.tokens) - 1)
                    _, rows = leaves[index - len(draft) - 1]
        finally:
            # The last token has to run for the next logits, unless those are held.
            computed = len(self.tokens) - (self.held_logits is None)
            self.page_table.rewind(min(self.page_table.length, computed))
        self.mode_tracker.read(b"".join([self._pieces[token] for token in self.tokens[start:]]))
        if self.finish_reason:
            self.boundaries.end_reply()
        return Chunk(
            text=text + (self._detokenizer.flush() if self.finish_reason else ""),
            token_ids=tuple(self.tokens[start:]),
            logprobs=tuple(logprobs),
            finish_reason=self.finish_reason,
        )

    def report(self, outcome: Chunk | Failure) -> None:
        """Send a step's chunk, or an error, to the listener."""
        self.failed = not isinstance(outcome, Chunk)
        self.listener(self._output(outcome) if isinstance(outcome, Chunk) else outcome)

    def _note_progress(self) -> None:
        self._furthest_prefill = done = max(self._furthest_prefill, self.page_table.length)
        if self.request.options.report_progress and done > self._reported_prefill:
            self._reported_prefill = done
            seconds = time.perf_counter() - (self._admitted_at or self._created_at)
            progress = PrefillProgress(self.prompt_length, self.cached_tokens, done, seconds)
            self.listener(EngineOutput(self._index, _NO_TOKENS, progress=progress))

    def _output(self, chunk: Chunk) -> EngineOutput:
        output = EngineOutput(self._index, chunk, drafts=self.reported_drafts)
        if self.generated == len(chunk.token_ids):
            output.prompt_logprobs = self._prompt_logprobs
        if chunk.finish_reason:
            output.ending = self._ending()
            output.chunk = replace(chunk, stats=output.ending.stats)
        return output

    def _ending(self) -> Ending:
        decoding = time.perf_counter() - self._first_token_at
        speculation = self.speculation_counts.stats()
        stats = Stats(
            prompt_tokens=self.prompt_length,
            completion_tokens=self.generated,
            drafted_tokens=sum(count.drafted for count in speculation.by_position),
            accepted_tokens=sum(count.accepted for count in speculation.by_position),
            prefill_seconds=self._first_token_at - self._created_at,
            decode_seconds=decoding if self.generated > 1 else 0.0,
            speculation=speculation,
            cached_tokens=self.cached_tokens,
        )
        return Ending(
            stats=stats,
            stop_string=self._detokenizer.stop_string,
            reasoning_tokens=self.sampler.thinking.tokens if self.sampler.thinking else 0,
            queue_seconds=(self._admitted_at or self._created_at) - self._created_at,
        )

    def _logprob(self, sample: Sample) -> TokenLogprob:
        def entry(token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            piece = self._pieces[token]
            return TokenLogprob(token_id=token, token_bytes=piece, logprob=logprob, top=top)

        top = tuple(itertools.starmap(entry, sample.top_logprobs))
        return entry(sample.token, sample.logprob, top)

    def _commit(self, token: int) -> str:
        """Append a token, apply the stop rules, and return the text that can now be shown."""
        self.tokens.append(token)
        if token in self.sampler.end_tokens:
            self.finish_reason = "stop"
            return self._detokenizer.end_at(token)
        may_stop = self.generated >= self.request.params.min_tokens
        text, constraint = self._detokenizer.push(token, may_stop), self.sampler.constraint
        if self._detokenizer.stop_string or (constraint and constraint.complete):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"
        return text


def _end_tokens(request: EngineRequest, tokenizer: Tokenizer, vocab_size: int) -> set[int]:
    params = request.params
    model_ends = () if params.ignore_eos and not request.constraints else tokenizer.end_tokens
    # A special token prints nothing, so a stop string that spells one stops at its id.
    ends = (*model_ends, *params.stop_token_ids, *tokenizer.special_tokens_among(params.stop))
    return {token for token in ends if 0 <= token < vocab_size}
