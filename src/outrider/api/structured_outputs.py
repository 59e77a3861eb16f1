"""Defines how a Python caller asks for structured output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.api.errors import RequestError, first_line, refuse


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Says what a reply must fit. Give exactly one field.

    Attributes:
        json: A JSON schema, as a dictionary, as text, or as a Pydantic model's class.
        regex: A regular expression that the whole reply matches.
        choice: The reply is one of these texts.
        grammar: A grammar in GBNF or Lark.
        json_object: The reply is any JSON object.
    """

    json: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        given = [name for name, it in vars(self).items() if it is not None and it is not False]
        if len(given) != 1:
            names = ", ".join(vars(self))
            message = f"structured_outputs takes exactly one of {names}, but has {len(given)}"
            raise RequestError(message, "structured_outputs")
        if not isinstance(self.regex, str | None):
            refuse("regex", "text", self.regex, RequestError)
        if not (self.grammar is None or (isinstance(self.grammar, str) and self.grammar)):
            refuse("grammar", "text that is not empty", self.grammar, RequestError)
        if self.choice is not None:
            is_listed = isinstance(self.choice, list | tuple)
            if not (is_listed and all(isinstance(each, str) for each in self.choice)):
                refuse("choice", "a list of texts", self.choice, RequestError)
        if self.json is not None and not isinstance(self.json, Mapping | str):
            vars(self)["json"] = _schema_of(self.json)


def _schema_of(model: Any) -> dict[str, Any]:
    try:
        schema: dict[str, Any] = model.model_json_schema()
    except Exception as error:  # The class is the caller's, and so is whatever it raises.
        expected = "json must be a JSON schema, or a Pydantic model's class that has one"
        raise RequestError(f"{expected}: {first_line(error)}", "json") from None
    # Or a reply could run on with fields that the class would only drop.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema
