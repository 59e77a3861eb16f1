"""The child process that translates a client's grammar and compiles it for the first time.

A small grammar can take hours, all memory or the whole stack, in native code that nothing can
interrupt. Here that only ends the child. It reads a `GrammarSource` and writes a verdict, as JSON.
"""

import contextlib
import json
import resource
import signal
import sys
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLParserLimits, grammar_from, regex_to_lark

from outrider.core.grammar import Structure

COMPILE_SECONDS = 0.6
COMPILE_BYTES = 1 << 30
# Terse errors, because the verbose ones quote the reply.
LIMITS = LLParserLimits(verbose_errors=False)

# Models write JSON with these spaces, and only where spaces are fixed can the rest be forced.
_FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_KNOWN_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)


def translate(lark: str, parts: dict[str, Structure]) -> str:
    def assembled(grammar_of: Callable[[Structure], dict[str, Any]]) -> str:
        named = (grammar_of(part) | {"name": name} for name, part in parts.items())
        return _checked([{"lark_grammar": lark}, *named])

    try:
        return assembled(_as_given)
    except ValueError:
        if not any(part.fallback for part in parts.values()):
            raise
    return assembled(_as_far_as_possible)


def _as_given(part: Structure) -> dict[str, Any]:
    if part.kind == "json_schema":
        return _json_grammar(_pruned(json.loads(part.source), _says_nothing), bool(part.fallback))
    if part.kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(part.source)}/"}
    text = grammar_from(part.kind, part.source)
    lark = json.loads(text)["grammars"][0]["lark_grammar"] if text.startswith("{") else text
    return {"lark_grammar": lark}


def _as_far_as_possible(part: Structure) -> dict[str, Any]:
    """Patterns are what most often fails, for their look-ahead."""
    grammar = _as_given(part)
    if part.fallback is None:
        return grammar
    for attempt in (grammar, _pruned(grammar, lambda k, v: k == "pattern" and isinstance(v, str))):
        with contextlib.suppress(ValueError):
            _checked([attempt])
            return attempt
    return _as_given(part._replace(source=part.fallback))


def _json_grammar(schema: dict[str, Any], lenient: bool) -> dict[str, Any]:
    own = given if isinstance(given := schema.get("x-guidance"), dict) else {}
    spaces = {} if own.get("whitespace_flexible") else _FIXED_SPACES
    style = {**spaces, "coerce_one_of": True, "lenient": lenient} | own
    return {"json_schema": schema | {"x-guidance": style}}


def _says_nothing(keyword: str, value: object) -> bool:
    """Pydantic and zod write these, which llguidance would refuse."""
    if keyword == "format":
        return isinstance(value, str) and value not in _KNOWN_FORMATS
    return keyword == "propertyNames" and value == {"type": "string"}


def _pruned(node: Any, unwanted: Callable[[str, object], bool]) -> Any:
    """A schema without the `unwanted` keywords. Values and properties' names are no keywords."""
    if isinstance(node, list):
        return [_pruned(each, unwanted) for each in node]
    if not isinstance(node, dict):
        return node
    kept = {key: value for key, value in node.items() if not unwanted(key, value)}
    for key, value in kept.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[key] = {name: _pruned(schema, unwanted) for name, schema in value.items()}
        elif key not in ("const", "enum"):
            kept[key] = _pruned(value, unwanted)
    return kept


def _checked(grammars: list[dict[str, Any]]) -> str:
    text = json.dumps({"grammars": grammars})
    failed, messages = LLMatcher.validate_grammar_with_warnings(text, limits=LIMITS)
    if failed:
        raise ValueError(messages[0])
    return text


def main() -> None:
    lark, parts = json.load(sys.stdin)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # a tighter limit stands already
        resource.setrlimit(resource.RLIMIT_DATA, (COMPILE_BYTES, COMPILE_BYTES))
    # Processor time, so that a busy machine refuses no more than an idle one. The signal is fatal.
    signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
    try:
        verdict = {"grammar": translate(lark, {k: Structure(*v) for k, v in parts.items()})}
    except (ValueError, RecursionError) as error:
        verdict = {"error": str(error)}
    signal.setitimer(signal.ITIMER_PROF, 0)
    json.dump(verdict, sys.stdout)


if __name__ == "__main__":
    main()
