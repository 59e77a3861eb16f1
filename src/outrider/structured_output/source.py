"""A language that a reply must keep to, as the client described it."""

import json
from collections.abc import Mapping
from typing import Literal, NamedTuple

MAX_GRAMMAR_BYTES = 1 << 20


class Structure(NamedTuple):
    """`source` is a JSON schema, a regex, GBNF or Lark, or a JSON list of the allowed strings.

    If it cannot be enforced, `fallback`, a source of the same kind, stands in if there is one.
    With `may_narrow`, branches of a `oneOf` that overlap may be narrowed until they do not.
    """

    kind: Literal["json_schema", "regex", "gbnf", "choice"]
    source: str
    fallback: str | None = None
    may_narrow: bool = True


class GrammarSource(NamedTuple):
    """Rules in Lark, in which `@name` stands for one of the `parts`. `param` is for errors."""

    lark: str
    parts: Mapping[str, Structure]
    param: str


def literal(text: str) -> str:
    """Write a string as both JSON and Lark read it. Lark wants DEL escaped too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
