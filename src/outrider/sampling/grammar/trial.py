"""The child process that translates a client's grammar and compiles it for the first time.

A small grammar can take hours, all memory or the whole stack, in native code that nothing can
interrupt. Here that only ends the child. It reads a `GrammarSource` and writes a verdict, as JSON.
"""

import contextlib
import json
import resource
import signal
import sys
from typing import Any

from llguidance import LLMatcher, LLParserLimits, grammar_from

from outrider.core.grammar import Structure

COMPILE_SECONDS = 0.6
COMPILE_BYTES = 1 << 30
# Terse errors, because the verbose ones quote the reply.
LIMITS = LLParserLimits(verbose_errors=False)

# Models write JSON with these spaces, and only where spaces are fixed can the rest be forced.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
}


def translate(lark: str, parts: dict[str, Structure]) -> str:
    named = [_enforceable(part) | {"name": name} for name, part in parts.items()]
    return _checked([{"lark_grammar": lark}, *named])


def _enforceable(part: Structure) -> dict[str, Any]:
    if part.kind != "json_schema":
        [grammar] = json.loads(_as_grammars(part))["grammars"]
        return {"lark_grammar": grammar["lark_grammar"]}
    if part.fallback is None:
        return _json_grammar(part.source, lenient=False)
    with contextlib.suppress(ValueError):
        _checked([grammar := _json_grammar(part.source, lenient=True)])
        return grammar
    return _json_grammar(part.fallback, lenient=True)


def _as_grammars(part: Structure) -> str:
    text = grammar_from(part.kind, part.source)
    return text if text.startswith("{") else json.dumps({"grammars": [{"lark_grammar": text}]})


def _json_grammar(source: str, lenient: bool) -> dict[str, Any]:
    schema = json.loads(source)
    own_style = schema.get("x-guidance")
    style = _JSON_STYLE | {"lenient": lenient} | (own_style if isinstance(own_style, dict) else {})
    return {"json_schema": schema | {"x-guidance": style}}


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
