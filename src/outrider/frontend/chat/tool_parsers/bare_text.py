"""Constrains a string to its schema, in formats that write it without JSON's quotes and escapes.

llguidance knows `pattern`, `format` and lengths only inside JSON, so here they become regexes.
"""

import re

from llguidance import regex_to_lark

from outrider.frontend.chat.conversation import Tool
from outrider.frontend.chat.lark_builder import LarkBuilder
from outrider.frontend.chat.tool_parsers.parameters import COMBINERS, Schema, count_bounds
from outrider.structured_output.source import MAX_GRAMMAR_BYTES, Enclosure, Structure, literal
from outrider.structured_output.string_formats import FORMATS

_ANYTHING = "(?s:.*)"
# An escape, a class of characters or one character. A class need not close, so no search fails.
_REGEX_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)


def bare_text(
    grammar: LarkBuilder, tool: Tool, schema: Schema, end_tag: str = "", padding: str = ""
) -> str | None:
    """Return a rule for the strings that fit the schema, or None if every string does.

    With an `end_tag`, the text cannot contain the tag, and the rule ends in `padding` and the tag.
    """
    if tool.text_grammar:
        enclosure = Enclosure(escaped=False, ending=padding + end_tag, end_tag=end_tag)
        return grammar.embed_for_tool(tool.text_grammar._replace(enclosure=enclosure))
    for key in schema.keys() & {"$ref", "not", "if", *COMBINERS}:
        tool.refuse_if_strict(f"{key} for a string")
    name, pattern = schema.get("format"), schema.get("pattern")
    regexes = [FORMATS[name]] if isinstance(name, str) and name in FORMATS else []
    least, most = count_bounds(tool, schema, "Length", bool(regexes or pattern or end_tag))
    if least or most is not None:
        regexes.append(f"(?s:.){{{least},{'' if most is None else most}}}")
    without_pattern = _lark(regexes or [_ANYTHING], end_tag, padding)
    if isinstance(pattern, str):
        # A pattern that is cut here is still refused for its size.
        regexes.append(_as_whole_match(pattern[:MAX_GRAMMAR_BYTES]))
    if not regexes:
        return None
    fallback = None if tool.strict else without_pattern
    return grammar.embed_for_tool(Structure("gbnf", _lark(regexes, end_tag, padding), fallback))


def _lark(regexes: list[str], end_tag: str, padding: str) -> str:
    # In JSON Schema's dialect, \d and \w are ASCII.
    text = " & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes)
    if end_tag:
        tag, ending = regex_to_lark(re.escape(end_tag)), literal(padding + end_tag)
        text = f"({text} & ~/{_ANYTHING}{tag}{_ANYTHING}/) {ending}"
    return f"start: TEXT\nTEXT: {text}"


def _as_whole_match(pattern: str) -> str:
    """Pad each top-level alternative to match anywhere in a string, except at its anchors."""
    branches, depth = [list[str]()], 0
    for atom in _REGEX_ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    padded = []
    for branch in branches:
        before, after = (_ANYTHING * (anchor not in branch) for anchor in "^$")
        padded.append(f"{before}(?:{''.join(branch)}){after}")
    return "|".join(padded)
