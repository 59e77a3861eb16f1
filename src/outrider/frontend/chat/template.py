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

from outrider.api.errors import ConfigError, RequestError, first_line
from outrider.frontend.chat.conversation import Message
from outrider.frontend.chat.named_templates import refuse_unknown_name
from outrider.frontend.chat.sandbox import Sandbox, time_limit, with_small_numbers
from outrider.system.files import read_text
from outrider.text.tokenizer_files.folder_tokenizer import templates_by_name

# The CPU time allowed for rendering grows with the conversation.
RENDER_SECONDS, _SECONDS_PER_ITEM, _MAX_SECONDS = 0.5, 0.002, 4.0
_ITEMS_PER_TOOL = 5
# From each message, Gemma 4's and gpt-oss's templates look through all that follow.
_SECONDS_PER_PAIR = 1e-5

# These tags mark the assistant's text for training, and print nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
_TEMPLATE_KEY = re.compile(r'"chat_template"\s*:')


def read_template(path_or_source: str) -> str:
    """Return a template given inline, as a Jinja file, or as a JSON file with `chat_template`."""
    if "{{" in path_or_source or "{%" in path_or_source:
        return path_or_source
    path = Path(os.path.expanduser(path_or_source))  # noqa: PTH111 (Path's own can raise)
    refuse_unknown_name(path_or_source)
    source = read_text(path, ConfigError)
    # JSON that holds a template is valid Jinja too, and would print itself into every prompt.
    try:
        content = json.loads(source)
    except (ValueError, RecursionError) as error:
        if _TEMPLATE_KEY.search(source):
            raise ConfigError(f"{path} is not valid JSON: {error}") from None
        return source
    given = content.get("chat_template") if isinstance(content, dict) else content
    if (template := templates_by_name(given).get("default")) is None:
        raise ConfigError(f'{path} is JSON with no "chat_template", or with none named "default"')
    return template


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = with_small_numbers(_to_json)
        helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(r"\1with\2", source), {**helpers, **named_tokens}
            )
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template has an error on line {error.lineno}: {first_line(error)}"
            ) from None
        except Exception as error:  # Python's own compiler has limits and rules too.
            raise ConfigError(f"the chat template does not compile: {first_line(error)}") from None

    def require_working(self) -> Self:
        """Refuse a template that would silently leave out the user's message."""
        with contextlib.suppress(RequestError):  # It may require another kind of conversation.
            if "hello" not in self.render([{"role": "user", "content": "hello"}], 1 << 20):
                raise ConfigError("the chat template never prints the content of `messages`")
        return self

    def render(
        self,
        messages: Sequence[Message],
        max_length: int,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Render the prompt, stopping as soon as it is longer than `max_length` characters."""
        given: dict[str, Any] = {"add_generation_prompt": True, "tools": None, "documents": None}
        given |= variables or {}
        items = len(messages) + _ITEMS_PER_TOOL * len(given["tools"] or ())
        growth = _SECONDS_PER_ITEM * items + _SECONDS_PER_PAIR * len(messages) ** 2
        seconds = min(RENDER_SECONDS + growth, _MAX_SECONDS)
        pieces, length = [], 0
        try:
            with time_limit(seconds):
                for piece in self._template.generate(given | {"messages": messages}):
                    pieces.append(piece)
                    length += len(piece)
                    if length > max_length:
                        break
        except Exception as error:  # A template can raise any exception.
            message = f"the chat template rejected the messages: {first_line(error)}"
            raise RequestError(message, "messages") from None
        return "".join(pieces)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson`, which escapes HTML and sorts keys, unlike any training data."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
