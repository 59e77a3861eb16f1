"""Checks what a caller gives for structured output. `param` names the field, for errors."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.errors import RequestError
from outrider.api.structured_outputs import StructuredOutputsParams
from outrider.frontend.chat.conversation import schema_text
from outrider.structured_output.source import Structure
from outrider.system.json_limits import parse_within_limits

ANY_OBJECT = {"type": "object"}


def structure_of(asked: StructuredOutputsParams, param: str) -> Structure | None:
    schema = ANY_OBJECT if asked.json_object else asked.json
    return (
        of_schema(schema, param)
        or of_regex(asked.regex)
        or of_choices(asked.choice, param)
        or of_grammar(asked.grammar)
    )


def of_schema(schema: Any, param: str) -> Structure | None:
    if schema is None:
        return None
    try:
        schema = parse_within_limits(schema, "it") if isinstance(schema, str) else schema
        if isinstance(schema, Mapping):
            return Structure("json_schema", schema_text(dict(schema), param))
    except ValueError as error:
        raise RequestError(f"{param} is not valid JSON: {error}", param) from None
    raise RequestError(f"{param} must be a JSON schema, which is an object", param)


def of_regex(regex: str | None) -> Structure | None:
    return None if regex is None else Structure("regex", regex)


def of_grammar(grammar: str | None) -> Structure | None:
    return Structure("gbnf", grammar) if grammar else None


def choices_without(bad_words: Sequence[str], choices: Structure, param: str) -> Structure:
    """Drop the choices with a bad word. Once one has begun, the grammar would force its end."""
    bad = set(map(str.strip, bad_words))
    kept = [
        choice
        for choice in json.loads(choices.source)
        if bad.isdisjoint([choice.strip(), *re.findall(r"\w+", choice)])
    ]
    if not kept:
        raise RequestError(f"bad_words bans every choice of {param}", param)
    return choices._replace(source=json.dumps(kept))


def of_choices(choices: Sequence[str] | None, param: str) -> Structure | None:
    if choices is not None and not choices:
        raise RequestError(f"{param} lists no choices", param)
    return None if choices is None else Structure("choice", json.dumps(choices))
