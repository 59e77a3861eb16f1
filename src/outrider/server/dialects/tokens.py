"""`/tokenize` and `/detokenize`, for the clients of both llama.cpp and vLLM."""

from pydantic import StrictInt

from outrider.core.errors import RequestError
from outrider.server.body import ListOf
from outrider.server.dialects.base import Json, QueryBody, first_given
from outrider.server.dialects.chat import ChatBody, FunctionTool
from outrider.service.service import Service

# Tokenizing takes a hundred times the text's own memory.
MAX_CHARACTERS = 1 << 21


class TokenizeBody(QueryBody):
    """Turn llama.cpp's `content`, or vLLM's `prompt` or `messages`, into token ids."""

    content: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: ListOf[Json] | None = None
    tools: ListOf[FunctionTool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None

    def answer(self, service: Service) -> Json:
        tokenizer, text = service.model.tokenizer, first_given(self.content, self.prompt, "")
        if self.messages is not None:
            chat = ChatBody(**self.model_dump(include=set(ChatBody.model_fields)))
            text, _ = service.prompts.render(chat.conversation())
        if len(text) > MAX_CHARACTERS:
            raise RequestError(f"the text is over the limit of {MAX_CHARACTERS:,} characters")
        adds = first_given(self.add_special, self.add_special_tokens, self.prompt is not None)
        tokens = tokenizer.encode(text, adds, parse_special=self.parse_special is not False)
        pieces = ({"id": token, "piece": _piece(tokenizer.pieces[token])} for token in tokens)
        listed = list(pieces) if self.with_pieces else tokens
        return {"tokens": listed, "count": len(tokens), "max_model_len": service.context}


class DetokenizeBody(QueryBody):
    """Turn token ids into text."""

    tokens: ListOf[StrictInt]

    def answer(self, service: Service) -> Json:
        service.prompts.check_ids(self.tokens, "tokens")
        text = service.model.tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}


def _piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)
