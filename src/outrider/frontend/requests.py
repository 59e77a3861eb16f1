"""The one generation call that every HTTP dialect makes, and how it becomes jobs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from outrider.api.errors import RequestError
from outrider.api.options import NO_OPTIONS, Options
from outrider.api.params import SamplingParams
from outrider.engine.request import EngineRequest
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.chat.shape import ReplyShape
from outrider.frontend.defaults import ModelRules
from outrider.frontend.prompts import Mixed, PromptEncoder
from outrider.sampling.bans import Bans
from outrider.sampling.thinking import ThinkingRules
from outrider.sampling.words import Spellings
from outrider.structured_output.compiler import GrammarCompiler
from outrider.structured_output.source import GrammarSource, Structure
from outrider.text.infill import Infill, infill_ends
from outrider.text.marks import ANY_SIGN
from outrider.text.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_REPLIES = 1024
# What a small body can multiply by its replies.
MAX_PROMPT_LOGPROBS, MAX_RULES = 1_000_000, 4_000_000

AnyPrompt = str | Mixed | Infill | Conversation


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    """
    Attributes:
        best: Of each prompt's choices, only this many are wanted: those of highest mean logprob.
        structure_param: The field that gave `structure`.
        biases: Added to the logit of a token id, or of each token of a text. None bans them.
        allowed_tokens: No others are chosen.
        bad_words: None of these is said, with a space before it or without.
        keep_last: A longer prompt is cut to its last tokens; -1 for as many as fit.
        size: The bytes that the client sent, which tell how much work it is to prepare.
        replica: In a cluster, the number of the replica that runs it, if that one can.
    """

    prompts: Sequence[AnyPrompt]
    params: SamplingParams
    options: Options = NO_OPTIONS
    best: int | None = None
    structure: Structure | None = None
    structure_param: str = ""
    biases: Mapping[int | str, float | None] = field(default_factory=dict)
    allowed_tokens: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    add_special_tokens: bool | None = None
    keep_last: int | None = None
    size: int = 0
    replica: int | None = None

    def __post_init__(self) -> None:
        if not self.prompts:
            raise RequestError("the prompt is empty", "prompt")
        if self.replies > MAX_REPLIES:
            message = f"prompts times n is {self.replies}, and the limit is {MAX_REPLIES}"
            raise RequestError(message, "n" if self.options.choices > 1 else "prompt")

    @property
    def replies(self) -> int:
        return len(self.prompts) * self.options.choices


class Encoded(NamedTuple):
    tokens: list[int]
    text: str | None
    shape: ReplyShape


class Prepared(NamedTuple):
    """A job for each prompt, the text that each came from, if any, and the shape of all replies."""

    jobs: list[EngineRequest]
    texts: list[str | None]
    shape: ReplyShape
    grammar: GrammarSource | None


class Preparer:
    """Does all that is slow or can be refused, before anything is queued. Thread-safe."""

    def __init__(
        self, prompts: PromptEncoder, tokenizer: Tokenizer, vocab_size: int, rules: ModelRules
    ) -> None:
        self._prompts, self._tokenizer, self._rules = prompts, tokenizer, rules
        self._spellings = Spellings(tokenizer.pieces[:vocab_size])
        self._grammars = GrammarCompiler(
            tokenizer.pieces[:vocab_size],
            tokenizer.special.union(prompts.marks),
            tokenizer.end_tokens,
            tokenizer.encode_verbatim,
        )

    def close(self) -> None:
        self._grammars.close()

    def prepare(self, call: GenerateRequest) -> Prepared:
        prepared = self.assemble(call, [self.encode(prompt, call) for prompt in call.prompts])
        if prepared.grammar:
            return prepared._replace(jobs=self.constrain(prepared.jobs, prepared.grammar))
        return prepared

    def assemble(self, call: GenerateRequest, encoded: Sequence[Encoded]) -> Prepared:
        """Make the jobs, which still have to be constrained if there is a grammar."""
        params, bans = self.sampling(call)
        prompts, texts, (shape, *_) = zip(*encoded, strict=True)
        _check_multiples(call, params, sum(map(len, prompts)))
        first = call.prompts[0]
        thinking = self._thinking(shape, first) if isinstance(first, Conversation) else None
        prediction, marks = self._prompts.encode_prediction(params), shape.framing.marks
        seeded = self._rules.seeded
        jobs = [
            EngineRequest(
                prompt,
                seeded(params),
                call.options,
                prediction,
                bans,
                thinking=thinking,
                marks=marks,
            )
            for prompt in prompts
        ]
        return Prepared(jobs, list(texts), shape, shape.grammar(call.structure_param))

    def constrain(
        self, jobs: list[EngineRequest], grammar: GrammarSource, quick: bool = False
    ) -> list[EngineRequest]:
        choices, salt = jobs[0].options.choices, jobs[0].params.cache_salt
        constraints = self._grammars.compile(grammar, salt, len(jobs) * choices, quick)
        return [
            replace(job, constraints=constraints[i * choices : (i + 1) * choices])
            for i, job in enumerate(jobs)
        ]

    def encode(self, prompt: AnyPrompt, call: GenerateRequest) -> Encoded:
        prompts, shape = self._prompts, ReplyShape(structure=call.structure)
        if isinstance(prompt, Infill):
            return Encoded(prompts.encode_infill(prompt), None, shape)
        if isinstance(prompt, Conversation):
            adds = bool(call.add_special_tokens)
            tokens, shape = prompts.encode_conversation(
                prompt, call.structure, adds, call.keep_last
            )
            return Encoded(tokens, None, shape)
        pieces = [prompt] if isinstance(prompt, str) else prompt
        adds = call.add_special_tokens is not False
        tokens = prompts.encode_mixed(pieces, "prompt", adds, call.keep_last)
        is_whole = isinstance(prompt, str) and not call.keep_last
        return Encoded(tokens, str(prompt) if is_whole else None, shape)

    def _thinking(self, shape: ReplyShape, conversation: Conversation) -> ThinkingRules | None:
        if shape.reasoning not in ("possible", "begun"):
            return None
        bounds, signs = shape.framing.bounds(shape), shape.framing.marks.signs
        tokens = {sign: [token] for token, sign in signs.items()}
        words = filter(None, re.split(f"({ANY_SIGN.pattern})", bounds.interruption))
        runs = (tokens.get(word) or self._tokenizer.encode_verbatim(word) for word in words)
        return ThinkingRules(
            begun=shape.reasoning == "begun",
            opening=bounds.opening,
            close=bounds.close,
            signs=signs,
            budget=conversation.thinking_budget,
            interruption=[token for run in runs for token in run],
        )

    def sampling(self, call: GenerateRequest) -> tuple[SamplingParams, Bans | None]:
        """Combine the call's settings with the model's rules."""
        params, encode = self._rules.applied_to(call.params), self._tokenizer.encode_verbatim
        biases = {
            token: bias
            for key, bias in call.biases.items()
            for token in (encode(key) if isinstance(key, str) else [key])
        }
        self._prompts.check_ids(biases, "logit_bias")
        self._prompts.check_ids(set(call.allowed_tokens or ()), "allowed_token_ids")
        banned = [[token] for token, bias in biases.items() if bias is None]
        words = [*filter(None, map(str.strip, call.bad_words))]
        for word in words:  # Their usual tokens are banned even inside longer words, as in vLLM.
            runs = encode(word), encode(f" {word}")
            banned += (run for run in runs if run and max(run) < self._prompts.vocab_size)
        stops = set(params.stop_token_ids)
        if isinstance(call.prompts[0], Infill):
            stops.update(infill_ends(self._tokenizer))
        params = replace(
            params,
            logit_bias={token: bias for token, bias in biases.items() if bias is not None},
            stop_token_ids=sorted(stops),
            logprobs=0 if call.best and params.logprobs is None else params.logprobs,
        )
        self._prompts.check_params(params)
        if not (banned or words or call.allowed_tokens or self._rules.biases):
            return params, None
        spelled = self._spellings.ban(words) if words else None
        return params, Bans(call.allowed_tokens, banned, spelled, self._rules.biases)


def _check_multiples(call: GenerateRequest, params: SamplingParams, prompt_tokens: int) -> None:
    if (alternatives := call.options.prompt_logprobs) is not None:
        entries = prompt_tokens * call.options.choices * (alternatives + 1)
        if entries > MAX_PROMPT_LOGPROBS:
            message = f"this asks for {entries:,} prompt logprobs, and the limit is"
            raise RequestError(f"{message} {MAX_PROMPT_LOGPROBS:,}", "prompt_logprobs")
    if call.replies * (len(params.logit_bias) + len(params.stop_token_ids)) > MAX_RULES:
        message = "logit_bias and stop_token_ids, times the replies, are over the limit of"
        raise RequestError(f"{message} {MAX_RULES:,}", "logit_bias")
