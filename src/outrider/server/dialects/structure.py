"""The many ways to ask for structured output: OpenAI's, vLLM's and llama.cpp's."""

import json
import re
from typing import Any, Literal

from pydantic import Field

from outrider.api.errors import RequestError
from outrider.frontend.chat.conversation import schema_text
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.foreign_fields import Foreign
from outrider.structured_output.source import Structure
from outrider.system.json_limits import parse_within_limits

_ANY_OBJECT = {"type": "object"}


class NamedSchema(RequestModel):
    schema_: Json | None = Field(None, alias="schema")


class Format(NamedSchema):
    """A response format. Chat nests its schema under `json_schema`, and other dialects do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(RequestModel):
    foreign_fields = (
        Foreign("whitespace_pattern disable_additional_properties", neutral=(False,)),
    )

    json_: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: ListOf[str] | None = None
    grammar: str | None = None
    structural_tag: None = None


class StructureFields(RequestModel):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: Json | None = None
    grammar: str | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None

    def structures(self) -> list[tuple[str, Structure | None]]:
        """List each field that can ask for structured output, with what it asks for."""
        nested = self.structured_outputs or StructuredOutputs(json=None)
        param = "structured_outputs"
        # llama.cpp's clients send an empty schema beside `grammar` to mean that they have none.
        schema = self.json_schema if self.grammar is None else self.json_schema or None
        return [
            of_format("response_format", self.response_format),
            ("json_schema", _of_schema(schema, "json_schema")),
            ("grammar", _of_grammar(self.grammar)),
            ("guided_json", _of_schema(self.guided_json, "guided_json")),
            ("guided_regex", _of_regex(self.guided_regex)),
            ("guided_choice", _of_choices(self.guided_choice, "guided_choice")),
            ("guided_grammar", _of_grammar(self.guided_grammar)),
            (param, _of_schema(nested.json_, param)),
            (param, _of_schema(_ANY_OBJECT if nested.json_object else None, param)),
            (param, _of_regex(nested.regex)),
            (param, _of_choices(nested.choice, param)),
            (param, _of_grammar(nested.grammar)),
        ]

    def chosen_structure(self) -> tuple[str, Structure | None]:
        given = [(param, structure) for param, structure in self.structures() if structure]
        if len(given) > 1:
            (first, _), (second, _), *_ = given
            raise RequestError(f"{first} and {second} both constrain the reply; give one", second)
        return given[0] if given else ("", None)


def of_format(param: str, asked: Format | None) -> tuple[str, Structure | None]:
    if asked is None or asked.type == "text":
        return param, None
    schema = (asked.json_schema or asked).schema_
    if asked.type == "json_schema" and schema is None:
        raise RequestError(f"{param} is of the type json_schema, but has no schema", param)
    return param, _of_schema(_ANY_OBJECT if schema is None else schema, param)


def _of_schema(schema: Any, param: str) -> Structure | None:
    if schema is None:
        return None
    try:
        schema = parse_within_limits(schema, "it") if isinstance(schema, str) else schema
        if isinstance(schema, dict):
            return Structure("json_schema", schema_text(schema, param))
    except ValueError as error:
        raise RequestError(f"{param} is not valid JSON: {error}", param) from None
    raise RequestError(f"{param} must be a JSON schema, which is an object", param)


def _of_regex(regex: str | None) -> Structure | None:
    return None if regex is None else Structure("regex", regex)


def _of_grammar(grammar: str | None) -> Structure | None:
    return Structure("gbnf", grammar) if grammar else None


def choices_without(bad_words: list[str], choices: Structure, param: str) -> Structure:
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


def _of_choices(choices: list[str] | None, param: str) -> Structure | None:
    if choices == []:
        raise RequestError(f"{param} lists no choices", param)
    return None if choices is None else Structure("choice", json.dumps(choices))
