"""The many ways to ask for structured output: OpenAI's, vLLM's and llama.cpp's."""

from typing import Literal

from pydantic import Field

from outrider.api.errors import RequestError
from outrider.frontend.structures import ANY_OBJECT, of_choices, of_grammar, of_regex, of_schema
from outrider.server.dialects.base import Json
from outrider.server.dialects.body import ListOf, RequestModel
from outrider.server.dialects.foreign_fields import Foreign
from outrider.structured_output.source import Structure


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
            ("json_schema", of_schema(schema, "json_schema")),
            ("grammar", of_grammar(self.grammar)),
            ("guided_json", of_schema(self.guided_json, "guided_json")),
            ("guided_regex", of_regex(self.guided_regex)),
            ("guided_choice", of_choices(self.guided_choice, "guided_choice")),
            ("guided_grammar", of_grammar(self.guided_grammar)),
            (param, of_schema(nested.json_, param)),
            (param, of_schema(ANY_OBJECT if nested.json_object else None, param)),
            (param, of_regex(nested.regex)),
            (param, of_choices(nested.choice, param)),
            (param, of_grammar(nested.grammar)),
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
    return param, of_schema(ANY_OBJECT if schema is None else schema, param)
