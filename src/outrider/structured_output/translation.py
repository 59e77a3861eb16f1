"""Translates a client's grammar, of any kind, into one that llguidance compiles."""

import json
import re
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from outrider.structured_output import schemas
from outrider.structured_output.gbnf.from_lark import enclosed_gbnf
from outrider.structured_output.gbnf.lark import gbnf_to_lark
from outrider.structured_output.source import GrammarSource, Structure, literal
from outrider.structured_output.vocabulary import GrammarVocabulary

# llguidance's own limits on matching would end valid replies halfway, and do not bound its time.
# They are out of reach here, and the worker process has limits on time and memory instead.
_NO_LIMIT = 1 << 40
LIMITS = LLParserLimits(
    max_items_in_row=_NO_LIMIT,
    initial_lexer_fuel=_NO_LIMIT,
    step_lexer_fuel=_NO_LIMIT,
    step_max_items=_NO_LIMIT,
    max_lexer_states=_NO_LIMIT,
    verbose_errors=False,  # The verbose ones quote the reply.
)

_LARK = re.compile(r"^[ \t\ufeff]*(?:%llguidance\b|[?!]?start[ \t]*:(?!:=))", re.MULTILINE)
_GBNF = re.compile(r"\ufeff?(?:\s|#[^\r\n]*)*+[\w-]+[ \t]*::=")


class Translation(NamedTuple):
    """A grammar in the form that llguidance compiles.

    Attributes:
        grammars: The top-level grammar, and then those that it embeds.
        extra_special_tokens: Ordinary tokens that must count as special under this grammar.
        forcing: Whether llguidance may look ahead for text that has no alternative.
    """

    grammars: list[dict[str, Any]]
    extra_special_tokens: frozenset[int] = frozenset()
    forcing: bool = True

    def matcher(self, tokenizer: LLTokenizer) -> LLMatcher:
        top, *parts = self.grammars
        option = "" if self.forcing else '%llguidance {"no_forcing": true}\n'
        text = json.dumps({"grammars": [{"lark_grammar": option + top["lark_grammar"]}, *parts]})
        return LLMatcher(tokenizer, text, log_level=0, limits=LIMITS)


def translate(source: GrammarSource, vocabulary: GrammarVocabulary) -> Translation:
    """Translate a grammar, or raise a ValueError that says why it cannot be enforced."""
    grammars, named, endless = [{"lark_grammar": source.lark}], set[int](), False
    for name, part in source.parts.items():
        if part.enclosure:
            gbnf = enclosed_gbnf(part.source, part.kind == "regex", part.enclosure)
        elif part.kind == "gbnf" and (_GBNF.match(part.source) or not _LARK.search(part.source)):
            gbnf = part.source
        else:
            grammars.append({"name": name} | _as_given(part))
            continue
        end_tag = part.enclosure.end_tag if part.enclosure else ""
        lark, named_here, never_ends = gbnf_to_lark(gbnf, vocabulary, end_tag)
        grammars.append({"name": name, "lark_grammar": lark})
        named, endless = named | named_here, endless or never_ends
    # The top-level grammar may need a token as text, as it needs </think> to end the reasoning.
    top_level = source.lark.encode(errors="replace")
    tags = {token for token in named if vocabulary.tokens[token].startswith(b"<")}
    extra = named - {token for token in tags if vocabulary.tokens[token] in top_level}
    extra = extra.difference(vocabulary.special_token_ids)
    # Forced text must be finite, and tokenizing it could give one of the extra special tokens.
    translation = Translation(grammars, frozenset(extra), forcing=not (extra or endless))
    if any(part.fallback for part in source.parts.values()) and _has_error(grammars):
        for index, (name, part) in enumerate(source.parts.items(), start=1):
            if part.fallback:
                grammars[index] = {"name": name} | _best_effort(part, part.fallback)
    return translation


def _as_given(part: Structure) -> dict[str, Any]:
    match part.kind:
        case "json_schema":
            schema, lenient = json.loads(part.source), bool(part.fallback)
            return {"json_schema": schemas.enforceable(schema, lenient, part.may_narrow)}
        case "regex":
            if (len(part.source) - len(part.source.rstrip("\\"))) % 2:
                raise ValueError("it ends in a backslash that escapes nothing")
            # With "d", \d means 0 to 9, and not the digits of every script.
            lark = f"start: /{regex_to_lark(part.source, 'd') or '(?:)'}/"
        case "choice":  # As one lexeme, a long list costs the parser nothing.
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(literal, json.loads(part.source)))
        case "gbnf":
            lark = part.source.removeprefix("\ufeff")
    return {"lark_grammar": lark}


def _best_effort(part: Structure, fallback: str) -> dict[str, Any]:
    """Try the part as given, then without its patterns, which fail most often, then `fallback`."""
    attempts = [given := _as_given(part)]
    if "json_schema" in given:
        attempts.append({"json_schema": schemas.without_patterns(given["json_schema"])})
    for attempt in attempts:
        if not _has_error([attempt]):
            return attempt
    return _as_given(part._replace(source=fallback))


def _has_error(grammars: list[dict[str, Any]]) -> bool:
    text = json.dumps({"grammars": grammars})
    return LLMatcher.validate_grammar_with_warnings(text, limits=LIMITS)[0]
