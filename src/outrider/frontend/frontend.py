"""Turns a `GenerateRequest` into `EngineRequest`s.

It needs no weights, so a cluster's router can run it without loading the model.
"""

import asyncio
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from outrider.api.config import Config
from outrider.api.errors import RequestError, check_number
from outrider.api.params import SamplingParams, given_fields, with_changes
from outrider.api.sampling_settings import Settings, resolve
from outrider.frontend.adapters import AdapterChoices
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.defaults import ModelRules, merge_settings
from outrider.frontend.executor import SizedExecutor
from outrider.frontend.prompts import PromptEncoder
from outrider.frontend.requests import AnyPrompt, GenerateRequest
from outrider.frontend.structures import choices_without, structure_of
from outrider.sampling.bans import Bans
from outrider.sampling.dry import Repeats
from outrider.sampling.thinking import ThinkingRules
from outrider.sampling.words import Spellings
from outrider.sequence.request import EngineRequest
from outrider.speculation.drafters.interface import DrafterKind
from outrider.structured_output.compiler import GrammarCompiler, SlowGrammarError
from outrider.structured_output.source import GrammarSource
from outrider.text.control_tokens import ANY_SENTINEL
from outrider.text.infill import Infill, infill_ends
from outrider.text.tokenizer import Tokenizer

# These grow with the number of replies, so a small HTTP body could ask for gigabytes of them.
MAX_PROMPT_LOGPROBS, MAX_RULES = 1_000_000, 4_000_000
_QUICK_GRAMMAR_THREADS, _SLOW_GRAMMAR_THREADS = 4, 2
# A bad word takes as long to prepare as this many bytes of a prompt.
_BAD_WORD_BYTES = 256


@dataclass(frozen=True, kw_only=True)
class FrontendModel:
    """Holds all of a model that the front end needs, which is everything but its weights."""

    config: Config
    fingerprint: str
    tokenizer: Tokenizer
    chat_format: ChatFormat | None
    defaults: Settings
    rules: ModelRules

    @property
    def supports_reasoning(self) -> bool:
        return mentions_reasoning(self.chat_format.template.source if self.chat_format else "")


def mentions_reasoning(template_source: str) -> bool:
    """Tell whether a chat template mentions reasoning, in any form."""
    return any(word in template_source for word in ("think", "reasoning"))


class Frontend:
    """Does all that is slow or can be refused before a request is queued. It is thread-safe."""

    def __init__(
        self,
        model: FrontendModel,
        vocab_size: int,
        context: int,
        drafters: Mapping[str, DrafterKind],
    ) -> None:
        self.model, self.context, self.drafters = model, context, drafters
        tokenizer, pieces = model.tokenizer, model.tokenizer.pieces[:vocab_size]
        self.prompts = PromptEncoder(
            tokenizer,
            model.chat_format,
            vocab_size,
            context,
            model.config.chat_template_kwargs,
            model.config.system_prompt,
            model.config.example_messages,
        )
        self.executor = SizedExecutor()
        self.adapters = AdapterChoices(model.config.adapters)
        self._spellings = Spellings(pieces)
        special = tokenizer.special.union(self.prompts.control_tokens)
        self._grammars = GrammarCompiler(
            pieces, special, tokenizer.end_tokens, tokenizer.encode_verbatim
        )
        # Grammars have two pools of their own, so that a slow one holds up only other slow ones.
        self._quick_grammars = ThreadPoolExecutor(_QUICK_GRAMMAR_THREADS, "outrider-grammar")
        self._slow_grammars = ThreadPoolExecutor(_SLOW_GRAMMAR_THREADS, "outrider-grammar")

    @property
    def fingerprint(self) -> str:
        """Return `system_fingerprint`, which also follows the adapters' default scales."""
        return self.model.fingerprint + self.adapters.fingerprint_suffix

    def close(self) -> None:
        self._quick_grammars.shutdown(wait=False)
        self._slow_grammars.shutdown(wait=False)
        self._grammars.close()

    def request(
        self, prompts: Sequence[AnyPrompt], params: SamplingParams, **options: Any
    ) -> GenerateRequest:
        """Make a local caller's request, with the model's defaults, as a dialect does for HTTP."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}")
        self.prompts.check_ids(params.logit_bias, "logit_bias")
        settings = merge_settings(self.model.defaults, given_fields(params))
        params, all_options = resolve(settings, **options)
        asked, param = params.structured_outputs, "structured_outputs"
        return GenerateRequest(
            prompts=prompts,
            params=params,
            options=all_options,
            structure=structure_of(asked, param) if asked else None,
            structure_param=param,
            biases=dict(params.logit_bias.items()),
        )

    def prepare(self, request: GenerateRequest) -> tuple[list[EngineRequest], ReplyShape]:
        """Return an engine request for each prompt, and how to parse the replies."""
        requests, shape, grammar = self.prepare_but_grammar(request)
        return self.constrain_now(requests, grammar) if grammar else requests, shape

    def prepare_but_grammar(
        self, request: GenerateRequest
    ) -> tuple[list[EngineRequest], ReplyShape, GrammarSource | None]:
        tokenized = [self._tokenize(prompt, request) for prompt in request.prompts]
        return self._assemble(request, tokenized)

    async def aprepare(self, request: GenerateRequest) -> tuple[list[EngineRequest], ReplyShape]:
        """Do `prepare`'s steps off the event loop, letting other requests in between them."""
        run, size = self.executor.run, request.body_bytes
        tokenized = [await run(size, self._tokenize, prompt, request) for prompt in request.prompts]
        size += _BAD_WORD_BYTES * len(request.params.bad_words or ())
        requests, shape, grammar = await run(size, self._assemble, request, tokenized)
        return await self.constrain(requests, grammar) if grammar else requests, shape

    async def constrain(
        self, requests: list[EngineRequest], grammar: GrammarSource
    ) -> list[EngineRequest]:
        """Compile the grammar off the event loop, and give each choice a constraint."""
        run = asyncio.get_running_loop().run_in_executor
        constrain = partial(self.constrain_now, requests, grammar)
        try:
            return await run(self._quick_grammars, partial(constrain, quick=True))
        except SlowGrammarError:
            return await run(self._slow_grammars, constrain)

    def _tokenize(
        self, prompt: AnyPrompt, request: GenerateRequest
    ) -> tuple[list[int], ReplyShape]:
        structure, bad_words = request.structure, request.params.bad_words
        if structure and structure.kind == "choice" and bad_words:
            structure = choices_without(bad_words, structure, request.structure_param)
        encoder, shape = self.prompts, ReplyShape(structure=structure)
        adds, keep_last = request.add_special_tokens, request.keep_last
        if isinstance(prompt, Conversation):
            return encoder.encode_conversation(prompt, structure, bool(adds), keep_last)
        if isinstance(prompt, Infill):
            return encoder.encode_infill(prompt), shape
        pieces = [prompt] if isinstance(prompt, str) else prompt
        return encoder.encode_mixed(pieces, adds is not False, keep_last), shape

    def _assemble(
        self, request: GenerateRequest, tokenized: Sequence[tuple[list[int], ReplyShape]]
    ) -> tuple[list[EngineRequest], ReplyShape, GrammarSource | None]:
        request = self.adapters.applied_to(request)
        params, bans = self._sampling(request)
        prompts, (shape, *_) = zip(*tokenized, strict=True)
        if request.body_bytes:
            _check_limits(request, params, sum(map(len, prompts)))
        first = request.prompts[0]
        thinking = self._thinking(shape, first) if isinstance(first, Conversation) else None
        prediction = self.prompts.encode_prediction(params)
        has_dry, pieces = "dry" in dict(request.options.chain), self.model.tokenizer.pieces
        requests = [
            EngineRequest(
                prompt,
                self.model.rules.seeded(params),
                request.options,
                prediction,
                bans,
                thinking=thinking,
                control_tokens=shape.reasoning_parser.control_tokens,
                repeats=Repeats.of(prompt, params, pieces) if has_dry else None,
            )
            for prompt in prompts
        ]
        return requests, shape, shape.grammar(request.structure_param)

    def constrain_now(
        self, requests: list[EngineRequest], grammar: GrammarSource, quick: bool = False
    ) -> list[EngineRequest]:
        choices, salt = requests[0].options.choices, requests[0].params.cache_salt
        constraints = self._grammars.compile(grammar, salt, len(requests) * choices, quick)
        return [
            replace(request, constraints=constraints[i * choices : (i + 1) * choices])
            for i, request in enumerate(requests)
        ]

    def _thinking(self, shape: ReplyShape, conversation: Conversation) -> ThinkingRules | None:
        if shape.reasoning not in ("possible", "begun"):
            return None
        delimiters, sentinels = (
            shape.reasoning_parser.delimiters(shape),
            shape.reasoning_parser.control_tokens.sentinels,
        )
        tokens = {sentinel: [token] for token, sentinel in sentinels.items()}
        words = filter(None, re.split(f"({ANY_SENTINEL.pattern})", delimiters.interruption))
        runs = (tokens.get(word) or self.model.tokenizer.encode_verbatim(word) for word in words)
        budget = conversation.thinking_budget
        return ThinkingRules(
            begun=shape.reasoning == "begun",
            opening=delimiters.opening,
            close=delimiters.close,
            sentinels=sentinels,
            budget=self.model.config.reasoning_budget if budget is None else budget,
            interruption=[token for run in runs for token in run],
        )

    def _sampling(self, request: GenerateRequest) -> tuple[SamplingParams, Bans | None]:
        """Tokenize the request's biases and bad words, and add the model's own rules."""
        rules, encode = self.model.rules, self.model.tokenizer.encode_verbatim
        params = rules.applied_to(request.params)
        biases = {
            token: bias
            for key, bias in request.biases.items()
            for token in (encode(key) if isinstance(key, str) else [key])
        }
        logit_bias = {token: bias for token, bias in biases.items() if bias is not None}
        self.prompts.check_ids(biases, "logit_bias")
        self.prompts.check_ids(params.allowed_token_ids or (), "allowed_token_ids")
        self.prompts.check_ids(params.stop_token_ids, "stop_token_ids")
        for bias in logit_bias.values():
            check_number("logit_bias", bias, -100, 100, RequestError)
        banned = [[token] for token, bias in biases.items() if bias is None]
        words = [*filter(None, map(str.strip, params.bad_words or ()))]
        for word in words:  # Their usual tokens are banned even inside longer words, as in vLLM.
            runs = encode(word), encode(f" {word}")
            banned += (run for run in runs if run and max(run) < self.prompts.vocab_size)
        stops = set(params.stop_token_ids)
        if isinstance(request.prompts[0], Infill):
            stops.update(infill_ends(self.model.tokenizer))
        chat_format = self.model.chat_format
        if isinstance(request.prompts[0], Conversation) and chat_format and not params.ignore_eos:
            params = with_changes(params, stop=(*params.stop, *filter(None, [chat_format.stop])))
        params = with_changes(
            params,
            logit_bias=logit_bias,
            stop_token_ids=tuple(sorted(stops)),
            logprobs=0 if request.best and params.logprobs is None else params.logprobs,
        )
        if not (banned or words or params.allowed_token_ids or rules.biases):
            return params, None
        spelled = self._spellings.ban(words) if words else None
        return params, Bans(params.allowed_token_ids, banned, spelled, rules.biases)


def _check_limits(request: GenerateRequest, params: SamplingParams, prompt_tokens: int) -> None:
    if (alternatives := request.options.prompt_logprobs) is not None:
        entries = prompt_tokens * request.options.choices * (alternatives + 1)
        if entries > MAX_PROMPT_LOGPROBS:
            message = f"the request asks for {entries:,} prompt logprobs, and the limit is"
            raise RequestError(f"{message} {MAX_PROMPT_LOGPROBS:,}", "prompt_logprobs")
    if request.replies * (len(params.logit_bias) + len(params.stop_token_ids)) > MAX_RULES:
        message = "the entries of logit_bias and stop_token_ids, times the number of replies,"
        raise RequestError(f"{message} are over the limit of {MAX_RULES:,}", "logit_bias")
