"""Renders conversations as transformers does. A template is untrusted, so it runs sandboxed."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2

from outrider.core.errors import ConfigError, RequestError, first_line
from outrider.core.files import read_text
from outrider.text.sandbox import Sandbox, time_limit

Message = Mapping[str, Any]

RENDER_SECONDS = 2.0

# These tags mark the assistant's words for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_template(path_or_source: str) -> str:
    if "{{" in path_or_source or "{%" in path_or_source:
        return path_or_source
    path = Path(os.path.expanduser(path_or_source))  # noqa: PTH111 (Path's own can raise)
    source = read_text(path, ConfigError)
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        match json.loads(source):
            case {"chat_template": str(template)}:  # such as a tokenizer_config.json
                return template
    return source


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(r"\1with\2", source), {**helpers, **named_tokens}
            )
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template has an error on line {error.lineno}: {first_line(error)}"
            ) from None
        except Exception as error:  # Python's own compiler has limits and rules too
            raise ConfigError(f"the chat template does not compile: {first_line(error)}") from None

    def require_working(self) -> Self:
        """Refuse a template that would drop what users say without a word."""
        with contextlib.suppress(RequestError):  # it may insist on another kind of conversation
            if "hello" not in self.render([{"role": "user", "content": "hello"}], 1 << 20):
                raise ConfigError("the chat template never prints the content of `messages`")
        return self

    def render(self, messages: Sequence[Message], max_length: int) -> str:
        """The prompt that asks for the assistant's next turn. It ends early past `max_length`."""
        if isinstance(messages, str | Mapping) or not messages:
            raise RequestError("messages must be a list of at least one message", "messages")
        conversation = [_normalized(message, index) for index, message in enumerate(messages)]
        pieces, length = [], 0
        try:
            with time_limit(RENDER_SECONDS):
                for piece in self._template.generate(
                    messages=conversation, add_generation_prompt=True, tools=None, documents=None
                ):
                    pieces.append(piece)
                    length += len(piece)
                    if length > max_length:
                        break
        except Exception as error:  # a template can raise whatever Python can
            message = f"the chat template rejected the messages: {first_line(error)}"
            raise RequestError(message, "messages") from None
        return "".join(pieces)


def _normalized(message: Message, index: int) -> dict[str, Any]:
    where = f"messages[{index}]"
    if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}", where)
    if "content" not in message and message["role"] != "assistant":
        raise RequestError(f"{where} has no content", where)
    role = "system" if message["role"] == "developer" else message["role"]
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"role": role, "content": _text_of(given.get("content", ""), where)}


def _text_of(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError(f"{where}.content must be text, or a list of text parts", where)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
