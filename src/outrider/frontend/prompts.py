"""Turns prompts and conversations into token ids that the model can take, or says why not."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from outrider.api.errors import ContextLengthError, RequestError
from outrider.api.params import SamplingParams
from outrider.frontend.chat.conversation import Conversation, Message
from outrider.frontend.chat.format import ChatFormat
from outrider.frontend.chat.shape import ReplyShape
from outrider.structured_output.source import Structure
from outrider.text.infill import Infill, encode_infill
from outrider.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Mixed = Sequence[int | str]

_PREDICTED_CHARACTERS_PER_TOKEN = 8


class PromptEncoder:
    """Renders chats with `template_arguments`, unless a conversation asks for other values.

    A conversation that has no system message gets the `system_prompt`. The `examples` follow it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_format: ChatFormat | None,
        vocab_size: int,
        context: int,
        template_arguments: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        examples: Sequence[tuple[str, str]] = (),
    ) -> None:
        self._examples = [{"role": role, "content": text} for role, text in examples]
        self._template_arguments, self._system_prompt = template_arguments, system_prompt
        self.vocab_size = vocab_size
        self._tokenizer = tokenizer
        self.chat_format = chat_format
        self.context = context
        # No longer text can fit, so it is refused without the cost of tokenizing it.
        self._max_characters = context * tokenizer.longest_piece

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.encode_mixed([prompt], add_special_tokens=True)
        if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
            raise RequestError("prompt must be text or a list of token ids", "prompt")
        return self._checked(list(prompt), "prompt")

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        return self.encode_conversation(Conversation(messages=messages))[0]

    def encode_conversation(
        self,
        conversation: Conversation,
        structure: Structure | None = None,
        add_special_tokens: bool = False,
        keep_last: int | None = None,
    ) -> tuple[list[int], ReplyShape]:
        pieces, shape = self.render(conversation, structure)
        tokens = self._tokenizer.encode_chat_pieces(pieces, add_special_tokens)
        return self._checked(self._last(tokens, keep_last), "messages"), shape

    def encode_mixed(
        self, pieces: Mixed, add_special_tokens: bool, keep_last: int | None = None
    ) -> list[int]:
        """Tokenize text and ids. Special tokens are added only if it begins with text."""
        characters = sum(len(piece) for piece in pieces if isinstance(piece, str))
        self._check_characters(characters, "prompt")
        if len(pieces) >= self.context and not keep_last:
            raise self._too_long(len(pieces), "prompt")
        tokens: list[int] = []
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                tokens += self._tokenizer.encode(piece, add_special_tokens and not index)
            else:
                tokens.append(piece)
        return self._checked(self._last(tokens, keep_last), "prompt")

    def encode_infill(self, infill: Infill) -> list[int]:
        self._check_characters(infill.characters, "prompt")
        return self._checked(encode_infill(infill, self._tokenizer), "prompt")

    def render(
        self, conversation: Conversation, structure: Structure | None = None
    ) -> tuple[list[str], ReplyShape]:
        """Apply the chat template. The text is in pieces, for `Tokenizer.encode_chat_pieces`."""
        chat_format = require_template(self.chat_format)
        if defaults := self._template_arguments:
            arguments = {**defaults, **conversation.template_arguments}
            conversation = replace(conversation, template_arguments=arguments)
        if self._system_prompt and _lacks_a_system_message(conversation.messages):
            system = {"role": "system", "content": self._system_prompt}
            conversation = replace(conversation, messages=[system, *conversation.messages])
        if self._examples and isinstance(given := conversation.messages, list | tuple) and given:
            start = 0 if _lacks_a_system_message(given) else 1
            messages = [*given[:start], *self._examples, *given[start:]]
            conversation = replace(conversation, messages=messages)
        pieces, shape = chat_format.render(conversation, structure, self._max_characters)
        self._check_characters(sum(map(len, pieces)), "messages")
        return pieces, shape

    def count(self, conversation: Conversation) -> int:
        return len(self._tokenizer.encode_chat_pieces(self.render(conversation)[0], False))

    @property
    def control_tokens(self) -> Collection[int]:
        """Return the special tokens that set off reasoning and tool calls in a reply."""
        return (
            self.chat_format.reasoning_parser.control_tokens.sentinels.keys()
            if self.chat_format
            else ()
        )

    def check_ids(self, tokens: Iterable[object], param: str) -> None:
        for token in tokens:
            if not (isinstance(token, int | Integral) and 0 <= int(token) < self.vocab_size):
                raise RequestError(
                    f"{param} has the token id {reprlib.repr(token)}, "
                    f"but ids run from 0 to {self.vocab_size - 1}",
                    param,
                )

    def encode_prediction(self, params: SamplingParams) -> list[int]:
        """Tokenize a prediction. It is only a hint, so what cannot be used is dropped."""
        if not params.prediction:
            return []
        text = params.prediction[: self.context * _PREDICTED_CHARACTERS_PER_TOKEN]
        tokens = self._tokenizer.encode(text.encode(errors="replace").decode(), False)
        return [token for token in tokens[: self.context] if token < self.vocab_size]

    def _last(self, tokens: list[int], count: int | None) -> list[int]:
        return tokens[-(self.context - 1 if count < 0 else count) :] if count else tokens

    def _check_characters(self, count: int, param: str) -> None:
        if count > self._max_characters:
            fewest_tokens = -(-count // self._tokenizer.longest_piece)
            raise self._too_long(fewest_tokens, param, f"at least {count} characters")

    def _checked(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise RequestError("the prompt is empty", param)
        if len(tokens) >= self.context:
            raise self._too_long(len(tokens), param)
        self.check_ids(tokens, param)
        return [int(token) for token in tokens]

    def _too_long(self, tokens: int, param: str, size: str = "") -> ContextLengthError:
        """Clients know an overflow by Anthropic's, llama.cpp's or OpenAI's words, so it has all."""
        error = ContextLengthError(
            f"the prompt is too long: it has {size or f'{tokens} tokens'}, which exceeds the "
            f"available context size. This model's maximum context length is {self.context} "
            "tokens, including at least one for the reply",
            param,
            code="context_length_exceeded",
        )
        error.tokens, error.context = tokens, self.context
        return error


def _lacks_a_system_message(messages: object) -> bool:
    """Look at the first message. Malformed ones are left for the template to refuse."""
    match messages:
        case [{"role": role}, *_]:
            return role not in ("system", "developer")
    return False


def require_template(chat_format: ChatFormat | None) -> ChatFormat:
    if chat_format is None:
        message = "this model has no chat template: give one with --chat-template, such as chatml"
        raise RequestError(message, "messages")
    return chat_format
