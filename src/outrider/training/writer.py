"""Has a model invent questions and answer them, in full batches, and records its hidden states."""

import random
from collections import abc
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from outrider.api.config import Config
from outrider.api.errors import ConfigError, RequestError
from outrider.api.params import SamplingParams
from outrider.api.results import TokenLogprob
from outrider.engine.engine import Engine
from outrider.frontend.chat.conversation import Conversation, effort_arguments
from outrider.frontend.chat.turn_markers import turn_markers
from outrider.frontend.prompts import PromptEncoder
from outrider.loading.memory import plan_memory
from outrider.loading.plan import footprint_of, memory_for
from outrider.loading.resolve import ResolvedModel
from outrider.loading.start import start_model
from outrider.sequence.request import EngineOutput, EngineRequest, Failure
from outrider.sequence.sequence import Sequence
from outrider.speculation.drafters.interface import BatchDrafter, DraftQuery, Proposal
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.speculator import Speculator, SpeculatorSetup
from outrider.training.corpus import Corpus, Transcript
from outrider.training.questions import Openings
from outrider.training.state_tap import plan_tap, states_before

TOP_TOKENS = 8
# On a processor, arithmetic is the limit well before this many sequences.
_BATCH_ON_CPU, _BATCH_ON_GPU = 32, 256
_ASKING = SamplingParams(temperature=1, min_p=0.01, min_tokens=4, max_tokens=48, stop=["\n"])
_ANSWERING = SamplingParams(temperature=0.7, min_p=0.02, logprobs=TOP_TOKENS)
# Many short replies teach more than a few long ones, but a head must know long ones too.
_REPLY_LENGTHS = (96, 128, 128, 160, 320)
# The share of replies that answer the user's own prompts, if there are any.
_OWN_SHARE = 0.5
_SHORTEST_REPLY = 8
# The tokens of context that a question and a short reply need.
_LEAST_ROOM = 128


class TextWriter(BatchDrafter):
    """Runs an engine of its own. It joins that as a drafter, to see each sequence as it ends."""

    name, prior, typical_tokens, free = "writer", (0.0,), 1, True

    def __init__(
        self,
        config: Config,
        target: ResolvedModel,
        encoder: PromptEncoder,
        aux_layers: tuple[int, ...],
        own_prompts: abc.Sequence[list[int]],
        corpus: Corpus,
        cleanup: ExitStack,
    ) -> None:
        self._tokenizer, self._encoder, self._corpus = target.tokenizer, encoder, corpus
        self._own_prompts, self._dice = own_prompts, random.Random()
        self._openings = Openings(target.tokenizer.pieces, self._dice)
        self._user_turn = turn_markers(encoder.chat_format).user_first
        if len(target.tokenizer.encode(self._user_turn, False)) + _LEAST_ROOM > encoder.context:
            raise ConfigError(f"a context of {encoder.context} tokens is too short to train in")
        self._replies: dict[Sequence, tuple[list[TokenLogprob], bool]] = {}
        self._questions: list[str] = []
        self._batch = _BATCH_ON_GPU if target.is_on_gpu else _BATCH_ON_CPU

        tap, footprint = plan_tap(target, aux_layers), footprint_of(config, target, None)
        memory = plan_memory(
            replace(config, max_running_requests=self._batch),
            footprint._replace(page_bytes=footprint.page_bytes + tap.state_bytes.page),
            available=memory_for(target)
            - (not target.is_on_gpu) * (corpus.max_bytes - corpus.size),
            model_context=encoder.context,
        )
        # Only the template's opening and each question are ever reused.
        memory = replace(memory, idle_pages=min(memory.idle_pages, 16 * self._batch))
        backend = target.platform.start()
        cleanup.callback(backend.close)
        runner, worker = start_model(backend, target, memory, config.max_step_rows, tap)
        assert runner.head
        self._tap = runner.head
        setup = SpeculatorSetup(
            drafters=[self], target_costs=Costs({1: 1.0, 2: 2.0}), max_draft_tokens=0, strict=True
        )
        speculator = Speculator(setup, worker.vocab_size)
        self._engine = Engine(worker, speculator, self._batch, target.tokenizer)

    @property
    def generated_tokens(self) -> int:
        return self._engine.generated_tokens

    def step(self) -> None:
        """Fill the batch, and run one step. Replies that end in it join the corpus."""
        scheduler = self._engine.scheduler
        for _ in range(self._batch - len(scheduler.running) - scheduler.count_waiting()):
            if self._questions:
                with suppress(RequestError):  # A question may be too long for a short context.
                    self._answer(self._prompt_for(self._questions.pop()), private=False)
            elif self._own_prompts and self._dice.random() < _OWN_SHARE:
                self._answer(self._dice.choice(self._own_prompts), private=True)
            else:
                self._ask()
        self._step()

    def cut_replies_short(self) -> None:
        """End every reply that is under way, so that what it has so far joins the corpus."""
        for sequence in self._replies:
            sequence.max_length = min(sequence.max_length, len(sequence.tokens) + 1)
        self._step()

    def estimated_rows(self, query: DraftQuery) -> int:
        return 0

    def propose(self, queries: list[DraftQuery]) -> list[Proposal]:
        return [Proposal() for _ in queries]

    def release(self, sequence: Sequence) -> None:
        if sequence.finish_reason and sequence in self._replies:
            self._record(sequence)

    def _step(self) -> None:
        """Run a step, and raise what went wrong in `release`, which the engine only notes."""
        replies = list(self._replies)
        self._engine.step()
        if error := next(filter(None, (each.drafter_error for each in replies)), None):
            raise error

    def _record(self, sequence: Sequence) -> None:
        logprobs, private = self._replies.pop(sequence)
        if sequence.generated < _SHORTEST_REPLY:
            return
        states = states_before(self._tap, sequence.page_table, sequence.prompt_length)
        tops = [each.top for each in logprobs[: len(states)]]
        transcript = Transcript(
            prompt=np.array(sequence.request.prompt, np.int32),
            reply=np.array([each.token_id for each in logprobs[: len(states)]], np.int32),
            states=states.astype(np.float16),
            top_tokens=np.array([[each.token_id for each in top] for top in tops], np.int32),
            top_logprobs=np.array([[each.logprob for each in top] for top in tops], np.float16),
        )
        self._corpus.add(transcript, private)

    def _ask(self) -> None:
        parts = [self._openings.draw()]

        def listen(output: EngineOutput) -> None:
            parts.append(output.chunk.text)
            if output.ending and (question := "".join(parts).strip()):
                self._questions.append(question)

        prompt = self._tokenizer.encode_chat_pieces(
            [self._user_turn + parts[0] or "The"], add_special_tokens=not self._user_turn
        )
        self._submit(prompt, _ASKING, listen)

    def _answer(self, prompt: list[int], private: bool) -> None:
        logprobs: list[TokenLogprob] = []
        params = replace(_ANSWERING, max_tokens=self._dice.choice(_REPLY_LENGTHS))
        sequence = self._submit(prompt, params, lambda each: logprobs.extend(each.chunk.logprobs))
        self._replies[sequence] = logprobs, private

    def _prompt_for(self, question: str) -> list[int]:
        if not self._encoder.chat_format:
            return self._encoder.encode(question)
        # A reply is short, so a model that thinks first would seldom reach its answer.
        effort = effort_arguments(self._dice.choice([None, "none"]))
        chat = Conversation(
            messages=[{"role": "user", "content": question}], optional_arguments=effort
        )
        return self._encoder.encode_conversation(chat)[0]

    def _submit(
        self, prompt: list[int], params: SamplingParams, listen: abc.Callable[[EngineOutput], None]
    ) -> Sequence:
        def deliver(output: EngineOutput | Failure) -> None:
            if not isinstance(output, EngineOutput):
                raise output
            listen(output)

        params = replace(params, seed=self._dice.getrandbits(62))
        [sequence] = self._engine.make_sequences([EngineRequest(prompt, params)], deliver)
        self._engine.add([sequence])
        return sequence
