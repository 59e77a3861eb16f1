"""Turns prompts and conversations into token ids that the model can take, or says why not."""

import reprlib
from collections.abc import Iterable, Sequence
from numbers import Integral

from outrider.core.errors import RequestError
from outrider.core.params import SamplingParams
from outrider.text.chat_template import ChatTemplate, Message
from outrider.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]

_PREDICTED_CHARACTERS_PER_TOKEN = 8


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, template: ChatTemplate | None, vocab_size: int, context: int
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocab_size = vocab_size
        self._context = context
        # No longer text can fit, so it is refused without the cost of tokenizing it.
        self._max_characters = context * tokenizer.longest_piece

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._encode_text(prompt, "prompt", add_special_tokens=True)
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise RequestError("prompt must be text or a list of token ids", "prompt")
        return self._checked(list(prompt), "prompt")

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        text = self.require_template().render(messages, self._max_characters)
        return self._encode_text(text, "messages", add_special_tokens=False)

    def require_template(self) -> ChatTemplate:
        if self._template is None:
            message = "this model has no chat template: give one with --chat-template"
            raise RequestError(message, "messages")
        return self._template

    def check_params(self, params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params must be a SamplingParams, not {type(params).__name__}")
        self._check_ids(params.logit_bias, "logit_bias")
        self._check_ids(params.stop_token_ids, "stop_token_ids")

    def encode_prediction(self, params: SamplingParams) -> list[int]:
        """It is only a hint, so what could not be of use is left out instead of refused."""
        if not params.prediction:
            return []
        text = params.prediction[: self._context * _PREDICTED_CHARACTERS_PER_TOKEN]
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode(), False)
        return [token for token in tokens[: self._context] if token < self._vocab_size]

    def _encode_text(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self._max_characters:
            raise self._too_long(f"at least {len(text)} characters", param)
        return self._checked(self._tokenizer.encode(text, add_special_tokens), param)

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if len(tokens) >= self._context:
            raise self._too_long(f"{len(tokens)} tokens", param)
        self._check_ids(tokens, param)
        return [int(token) for token in tokens]

    def _check_ids(self, tokens: Iterable[object], param: str) -> None:
        for token in tokens:
            if not (isinstance(token, Integral) and 0 <= int(token) < self._vocab_size):
                raise RequestError(
                    f"{param} has the token id {reprlib.repr(token)}, "
                    f"but ids run from 0 to {self._vocab_size - 1}",
                    param,
                )

    def _too_long(self, size: str, param: str) -> RequestError:
        return RequestError(
            f"the prompt is too long: it has {size}, and the maximum context length is "
            f"{self._context} tokens, including at least one for the reply",
            param,
            code="context_length_exceeded",
        )
