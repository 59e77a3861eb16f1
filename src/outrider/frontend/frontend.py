"""All that a model does with a request before any weight is read, which can run far from them."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from outrider.api.config import Config
from outrider.api.params import SamplingParams, given_fields
from outrider.api.sampling_settings import Settings, resolve
from outrider.engine.request import EngineRequest
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.defaults import ModelRules, merge_settings
from outrider.frontend.lanes import Lanes
from outrider.frontend.origins import DrafterKind
from outrider.frontend.prompts import PromptEncoder
from outrider.frontend.requests import AnyPrompt, GenerateRequest, Prepared, Preparer
from outrider.structured_output.compiler import SlowGrammarError
from outrider.structured_output.source import GrammarSource
from outrider.text.tokenizer import Tokenizer

_QUICK_GRAMMAR_THREADS, _SLOW_GRAMMAR_THREADS = 4, 2
# A bad word takes as long to prepare as this many bytes of a prompt.
_BAD_WORD_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """A model without its weights."""

    config: Config
    fingerprint: str
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    defaults: Settings
    rules: ModelRules

    @property
    def reasons(self) -> bool:
        """Whether its chat template knows of reasoning, in any form."""
        source = self.chat_format.template.source if self.chat_format else ""
        return any(word in source for word in ("think", "reasoning"))


class Frontend:
    def __init__(
        self, model: ModelCard, vocab_size: int, context: int, drafters: Mapping[str, DrafterKind]
    ) -> None:
        self.model, self.context, self.drafters = model, context, drafters
        self.prompts = PromptEncoder(model.tokenizer, model.chat_format, vocab_size, context)
        self._preparer = Preparer(self.prompts, model.tokenizer, vocab_size, model.rules)
        self.lanes = Lanes()
        # Threads of their own, so that a slow grammar holds up only other slow ones.
        self._quick_grammars = ThreadPoolExecutor(_QUICK_GRAMMAR_THREADS, "outrider-grammar")
        self._slow_grammars = ThreadPoolExecutor(_SLOW_GRAMMAR_THREADS, "outrider-grammar")

    def close(self) -> None:
        self._quick_grammars.shutdown(wait=False)
        self._slow_grammars.shutdown(wait=False)
        self._preparer.close()

    def prepare_chat(self, conversation: Conversation, params: SamplingParams) -> Prepared:
        """For a caller in this process, on its own thread."""
        return self._preparer.prepare(self._local_call(conversation, params))

    def _local_call(self, prompt: AnyPrompt, params: SamplingParams) -> GenerateRequest:
        """Fill in the model's defaults, as the dialects do for a request over HTTP."""
        self.prompts.check_params(params)
        params, options = resolve(merge_settings(self.model.defaults, given_fields(params)))
        biases: dict[int | str, float] = dict(params.logit_bias.items())
        return GenerateRequest(prompts=[prompt], params=params, options=options, biases=biases)

    async def prepare(self, call: GenerateRequest) -> Prepared:
        """Prepare it prompt by prompt, so that other calls get their turns in between."""
        run, preparer = self.lanes.run, self._preparer
        encoded = [await run(call.size, preparer.encode, prompt, call) for prompt in call.prompts]
        size = call.size + _BAD_WORD_BYTES * len(call.bad_words)
        prepared = await run(size, preparer.assemble, call, encoded)
        if prepared.grammar:
            return prepared._replace(jobs=await self.constrain(prepared.jobs, prepared.grammar))
        return prepared

    async def constrain(
        self, jobs: list[EngineRequest], grammar: GrammarSource
    ) -> list[EngineRequest]:
        """Also for jobs from another process, since constraints cannot travel."""
        run, constrain = asyncio.get_running_loop().run_in_executor, self._preparer.constrain
        try:
            return await run(self._quick_grammars, partial(constrain, jobs, grammar, quick=True))
        except SlowGrammarError:
            return await run(self._slow_grammars, constrain, jobs, grammar)
