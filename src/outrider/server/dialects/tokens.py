"""The routes that show or count a prompt's tokens, for the clients of llama.cpp and vLLM."""

from pydantic import StrictInt

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import Conversation
from outrider.frontend.frontend import Frontend
from outrider.server.dialects.base import Json, QueryBody, first_given
from outrider.server.dialects.body import ListOf
from outrider.server.dialects.chat import ChatBody, FunctionTool
from outrider.server.dialects.foreign_fields import PROMPT_FIELDS, TOKENIZER_FIELDS

# Tokenizing takes over a hundred times the text's own memory. A long context raises these.
MAX_BYTES, MAX_TOKENS = 1 << 20, 1 << 17
_BYTES_PER_TOKEN = 8


class ChatFields(QueryBody):
    """Holds those fields of a chat request that shape its prompt."""

    messages: ListOf[Json] | None = None
    tools: ListOf[FunctionTool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None

    def conversation(self) -> Conversation:
        own = self.model_dump(include=set(ChatFields.model_fields))
        return ChatBody.model_validate(own | {"messages": self.messages or []}).conversation()


class ApplyTemplateBody(ChatFields):
    """Return the prompt that the chat template makes of a conversation."""

    def answer(self, frontend: Frontend) -> Json:
        return {"prompt": "".join(frontend.prompts.render(self.conversation())[0])}


class ChatTokensBody(ChatFields):
    """Count the tokens of a chat's prompt."""

    def answer(self, frontend: Frontend) -> Json:
        count = frontend.prompts.count(self.conversation())
        return {"object": "response.input_tokens", "input_tokens": count}


class TokenizeBody(ChatFields):
    """Turn llama.cpp's `content`, or vLLM's `prompt` or `messages`, into token ids."""

    foreign_fields = (*PROMPT_FIELDS, *TOKENIZER_FIELDS)

    content: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None

    def answer(self, frontend: Frontend) -> Json:
        tokenizer, text = frontend.model.tokenizer, first_given(self.content, self.prompt, "")
        apart = None
        if self.messages is not None:
            apart, _ = frontend.prompts.render(self.conversation())
            text = "".join(apart)
        limit = max(MAX_BYTES, _BYTES_PER_TOKEN * frontend.context)
        if len(text.encode(errors="replace")) > limit:
            raise RequestError(f"the text is over the limit of {limit:,} bytes")
        adds = first_given(self.add_special, self.add_special_tokens, self.prompt is not None)
        parses = self.parse_special is not False
        if apart and parses:
            tokens = tokenizer.encode_chat_pieces(apart, adds)
        else:
            tokens = tokenizer.encode(text, adds, parse_special=parses)
        if self.with_pieces:
            _check_count(tokens, frontend)
        pieces = ({"id": token, "piece": _piece(tokenizer.pieces[token])} for token in tokens)
        listed = list(pieces) if self.with_pieces else tokens
        return {"tokens": listed, "count": len(tokens), "max_model_len": frontend.context}


class DetokenizeBody(QueryBody):
    """Turn token ids into text."""

    tokens: ListOf[StrictInt]

    def answer(self, frontend: Frontend) -> Json:
        _check_count(self.tokens, frontend)
        frontend.prompts.check_ids(self.tokens, "tokens")
        text = frontend.model.tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}


def _check_count(tokens: list[int], frontend: Frontend) -> None:
    if len(tokens) > (limit := max(MAX_TOKENS, frontend.context)):
        raise RequestError(f"{len(tokens):,} tokens are over the limit of {limit:,} to detokenize")


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
