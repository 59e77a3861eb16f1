"""Defines how a Python caller asks for structured output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.api.errors import RequestError, refuse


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
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        if len(given) != 1:
            names = ", ".join(vars(self))
            message = f"structured_outputs takes exactly one of {names}, but has {len(given)}"
            raise RequestError(message, "structured_outputs")
        for name in ("regex", "grammar"):
            if not isinstance(text := getattr(self, name), str | None):
                refuse(name, "text", text, RequestError)
        if self.choice is not None:
            is_listed = isinstance(self.choice, list | tuple)
            if not (is_listed and all(isinstance(each, str) for each in self.choice)):
                refuse("choice", "a list of texts", self.choice, RequestError)
        if self.json is not None and not isinstance(self.json, Mapping | str):
            if not hasattr(self.json, "model_json_schema"):
                refuse("json", "a JSON schema or a Pydantic model's class", self.json, RequestError)
            schema = self.json.model_json_schema()
            # Or a reply could run on with fields that the class would only drop.
            for each in (schema, *schema.get("$defs", {}).values()):
                if "properties" in each:
                    each.setdefault("additionalProperties", False)
            vars(self)["json"] = schema
