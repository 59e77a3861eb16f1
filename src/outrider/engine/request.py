"""One request's text so far, and the rules by which it grows and ends."""

import itertools
import time
from collections.abc import Callable, Sequence

from outrider.cache.pages import SequenceState
from outrider.core.arrays import FloatArray
from outrider.core.backend import Draw
from outrider.core.errors import EngineError
from outrider.core.params import SamplingParams
from outrider.core.results import Chunk, FinishReason, Stats, TokenLogprob
from outrider.runner.runner import Runner
from outrider.sampling.logprobs import token_logprob
from outrider.sampling.sampler import Sampler
from outrider.speculation.drafters.interface import Subject
from outrider.speculation.track import Track
from outrider.text.detokenizer import Detokenizer
from outrider.text.tokenizer import Tokenizer

# Called on the engine's thread, so it must return at once.
Listener = Callable[[Chunk | EngineError], None]

_ids = itertools.count()


class Request:
    """`tokens` is the prompt and the committed reply. `state` has computed a part of them."""

    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        listener: Listener,
        tokenizer: Tokenizer,
        runner: Runner,
        draw: Draw,
        prediction: Sequence[int] = (),
    ) -> None:
        self.params = params
        self.listener = listener
        self.tokens = list(prompt)
        self.state: SequenceState = runner.new_state()
        self.cancelled = False
        self.finish_reason: FinishReason | None = None

        self._prompt_length = len(prompt)
        context = runner.capacity.positions
        self._max_length = min(context, len(prompt) + int(params.max_tokens or context))
        model_ends = () if params.ignore_eos else tokenizer.end_tokens
        # A special token prints nothing, so a stop string that spells one stops at its id.
        ends = (*model_ends, *params.stop_token_ids, *tokenizer.special_tokens_among(params.stop))
        end_tokens = {token for token in ends if 0 <= token < runner.vocab_size}
        self.sampler = Sampler(params, prompt, runner.vocab_size, end_tokens, draw)
        self._pieces = tokenizer.pieces
        self._detokenizer = Detokenizer(tokenizer, params.stop)
        subject = Subject(
            id=next(_ids),
            tokens=self.tokens,
            prompt_length=len(prompt),
            max_length=self._max_length,
            sampler=self.sampler,
            prediction=prediction,
            cache_salt=params.cache_salt,
        )
        self.track = Track(subject, tokenizer.pieces, speculates=params.speculation != "off")
        self._created_at = self._first_token_at = time.perf_counter()

    @property
    def uncomputed(self) -> int:
        """One while decoding; more in prefill, and after a preemption."""
        return len(self.tokens) - self.state.length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def useful_drafts(self) -> int:
        """Every step ends with a token of the target's own, so the last needs no draft."""
        return self._max_length - len(self.tokens) - 1

    def accept(self, logits: FloatArray, draft: Sequence[int]) -> Chunk:
        """Sample row after row for as long as the draft guessed the sample.

        Row i follows draft token i - 1, and is sampled only once that token is committed.
        So penalties and stop rules see exactly what they see in plain decoding.
        """
        start, text, logprobs = len(self.tokens), "", list[TokenLogprob]()
        if not self.generated:
            self._first_token_at = time.perf_counter()
        for row, guess in zip(logits, [*draft, None], strict=True):
            token = self.sampler.sample(row)
            text += self._commit(token)
            if self.params.logprobs is not None:
                logprobs.append(token_logprob(row, token, self.params.logprobs, self._pieces))
            if token != guess or self.finish_reason:
                break
        self.state.rewind(len(self.tokens) - 1)
        self.track.subject.finished = self.finish_reason is not None
        return Chunk(
            text=text + (self._detokenizer.flush() if self.finish_reason else ""),
            token_ids=tuple(self.tokens[start:]),
            logprobs=tuple(logprobs),
            finish_reason=self.finish_reason,
        )

    def stats(self) -> Stats:
        decoding, tally = time.perf_counter() - self._first_token_at, self.track.tally
        return Stats(
            prompt_tokens=self._prompt_length,
            completion_tokens=self.generated,
            drafted_tokens=tally.drafted.total(),
            accepted_tokens=tally.accepted.total(),
            prefill_seconds=self._first_token_at - self._created_at,
            decode_seconds=decoding if self.generated > 1 else 0.0,
            speculation=tally.stats(),
        )

    def _commit(self, token: int) -> str:
        self.tokens.append(token)
        if token in self.sampler.end_tokens:
            self.finish_reason = "stop"
            return ""
        text = self._detokenizer.push(token, may_stop=self.generated >= self.params.min_tokens)
        if self._detokenizer.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._max_length:
            self.finish_reason = "length"
        return text
