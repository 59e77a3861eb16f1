"""The grammar that a reply must follow, as the client gave it and before it is compiled."""

import json
from collections.abc import Mapping
from typing import Literal, NamedTuple

MAX_GRAMMAR_BYTES = 1 << 20


class Enclosure(NamedTuple):
    """Says how text stands inside a tool call: `escaped` as in JSON or bare, then an `ending`.

    Bare text must not hold the `end_tag` with which that ending closes.
    """

    escaped: bool
    ending: str
    end_tag: str = ""


class Structure(NamedTuple):
    """A structured output, whose `source` is a JSON schema, regex, GBNF, Lark or JSON list.

    If it cannot be enforced, `fallback`, a source of the same kind, stands in if there is one.
    With `may_narrow`, branches of a `oneOf` that overlap may be narrowed until they do not.
    With an `enclosure`, the source is a regex or Lark, and describes the text before that applies.
    """

    kind: Literal["json_schema", "regex", "gbnf", "choice"]
    source: str
    fallback: str | None = None
    may_narrow: bool = True
    enclosure: Enclosure | None = None


class GrammarSource(NamedTuple):
    """A Lark grammar in which `@name` stands for one of `parts`. Errors name the field `param`."""

    lark: str
    parts: Mapping[str, Structure]
    param: str


def literal(text: str) -> str:
    """Quote a string so that both JSON and Lark read it. Lark needs DEL escaped too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
