"""The one generation call that every HTTP dialect makes, and how it becomes jobs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from outrider.core.errors import RequestError
from outrider.core.grammar import Structure
from outrider.core.markers import THINK_CLOSE
from outrider.core.options import NO_OPTIONS, Options
from outrider.core.params import SamplingParams
from outrider.engine.job import Job
from outrider.sampling.grammar.compiler import GrammarCompiler
from outrider.sampling.thinking import ThinkingRules
from outrider.service.prompts import Mixed, PromptEncoder
from outrider.text.chat.conversation import Conversation
from outrider.text.chat.shape import ReplyShape
from outrider.text.infill import Infill, infill_ends
from outrider.text.tokenizer import Tokenizer

MAX_CHOICES = 128
MAX_REPLIES = 1024

AnyPrompt = str | Mixed | Infill | Conversation


@dataclass(frozen=True, kw_only=True)
class Call:
    """
    Attributes:
        best: Of each prompt's choices, only this many are wanted: those of highest mean logprob.
        structure_param: The field that gave `structure`.
        text_biases: Added to the logits of each text's tokens. None bans them.
        bad_words: None of these is said, with a space before it or without.
        keep_last: A longer prompt is cut to its last tokens; -1 for as many as fit.
    """

    prompts: Sequence[AnyPrompt]
    params: SamplingParams
    options: Options = NO_OPTIONS
    best: int | None = None
    structure: Structure | None = None
    structure_param: str = ""
    text_biases: Mapping[str, float | None] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    add_special_tokens: bool | None = None
    keep_last: int | None = None

    def __post_init__(self) -> None:
        if not self.prompts:
            raise RequestError("the prompt is empty", "prompt")
        if self.replies > MAX_REPLIES:
            message = f"prompts times n is {self.replies}, and the limit is {MAX_REPLIES}"
            raise RequestError(message, "n" if self.options.choices > 1 else "prompt")

    @property
    def replies(self) -> int:
        return len(self.prompts) * self.options.choices

    @property
    def needs_grammar(self) -> bool:
        first = self.prompts[0]
        return bool(self.structure or (isinstance(first, Conversation) and first.callable_tools))


class Prepared(NamedTuple):
    """A job for each prompt, the text that each came from, if any, and the shape of all replies."""

    jobs: list[Job]
    texts: list[str | None]
    shape: ReplyShape


class Preparer:
    """Does all that is slow or can be refused, before anything is queued. Thread-safe."""

    def __init__(self, prompts: PromptEncoder, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._prompts, self._tokenizer = prompts, tokenizer
        self._grammars = GrammarCompiler(
            tokenizer.pieces[:vocab_size],
            tokenizer.special,
            tokenizer.end_tokens,
            tokenizer.encode_verbatim,
        )

    def prepare(self, call: Call) -> Prepared:
        params, options = self._sampling(call)
        encoded = [self._encode(prompt, call) for prompt in call.prompts]
        shape, first = encoded[0][2], call.prompts[0]
        source = shape.grammar(call.structure_param)
        grammar = source and self._grammars.compile(source, params.cache_salt)
        thinking = None
        if isinstance(first, Conversation) and shape.reasoning != "never":
            closing = self._tokenizer.encode_verbatim(THINK_CLOSE)
            thinking = ThinkingRules(shape.reasoning == "begun", first.thinking_budget, closing)
        prediction = self._prompts.encode_prediction(params)
        jobs = [Job(each[0], params, options, prediction, grammar, thinking) for each in encoded]
        return Prepared(jobs, [each[1] for each in encoded], shape)

    def _encode(self, prompt: AnyPrompt, call: Call) -> tuple[list[int], str | None, ReplyShape]:
        prompts, shape = self._prompts, ReplyShape(structure=call.structure)
        if isinstance(prompt, Infill):
            return prompts.encode_infill(prompt), None, shape
        param, adds = "prompt", call.add_special_tokens is not False
        if isinstance(prompt, Conversation):
            prompt, shape = prompts.render(prompt, call.structure)
            param, adds = "messages", bool(call.add_special_tokens)
        pieces = [prompt] if isinstance(prompt, str) else prompt
        tokens = prompts.encode_mixed(pieces, param, adds, call.keep_last)
        return tokens, prompt if isinstance(prompt, str) and not call.keep_last else None, shape

    def _sampling(self, call: Call) -> tuple[SamplingParams, Options]:
        params, options, encode = call.params, call.options, self._tokenizer.encode_verbatim
        biases, banned = dict(params.logit_bias), list(options.banned_sequences)
        self._prompts.check_ids((token for run in banned for token in run), "logit_bias")
        self._prompts.check_ids(options.allowed_tokens or (), "allowed_token_ids")
        for text, bias in call.text_biases.items():
            if bias is None:
                banned += ([token] for token in encode(text))
            else:
                biases |= dict.fromkeys(encode(text), bias)
        for word in filter(None, map(str.strip, call.bad_words)):
            banned += encode(word), encode(f" {word}")
        stops = params.stop_token_ids
        if isinstance(call.prompts[0], Infill):
            stops = (*stops, *infill_ends(self._tokenizer))
        ranked = call.best is not None and params.logprobs is None
        logprobs = 0 if ranked else params.logprobs
        params = replace(params, logit_bias=biases, stop_token_ids=stops, logprobs=logprobs)
        self._prompts.check_params(params)
        possible = [run for run in banned if run and max(run) < self._prompts.vocab_size]
        return params, replace(options, banned_sequences=possible)
