"""Rewrites a Lark grammar or a regex as GBNF, for the text of a tool's argument.

Such text stands inside a call: escaped as a JSON string, or before an end tag. llguidance can do
neither to a Lark grammar, whose greedy lexer would run on into what follows. GBNF has no lexer.
"""

import json
import re
from array import array
from collections.abc import Iterable
from functools import cache

from outrider.structured_output.gbnf.tree import LAST_CHARACTER
from outrider.structured_output.source import Enclosure

_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    rf"""(?P<nothing> \s+ | (?://|\#).* | ->\s*\w+ )
    | (?P<low>{_STRING}) \s*\.\.\s* (?P<high>{_STRING})
    | (?P<string>{_STRING}) (?P<any_case>i\b)?
    | /(?P<regex>(?:\\.|[^/\\])+)/ (?P<flags>[imsu]*)(?!\w)
    | (?P<name>[A-Za-z_]\w*)
    | ~\s*(?P<least>\d+) (?:\s*\.\.\s*(?P<most>\d+))?
    | (?P<sign> [][()|?*+] | \{{\d+(?:,\d*)?\}} )
    | (?P<other>.+)""",
    re.VERBOSE,
)
_DEFINITION = re.compile(r"[?!]*([A-Za-z_]\w*)(?:\.-?\d+)?\s*:(.*)")
_IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))\s*(//.*)?")
_REGEX_TOKEN = re.compile(
    r"""\(\?(?P<flags>[imsu]*(?:-[imsu]+)?)(?P<scope>[:)]) | (?P<opening>\((?:\?P?<\w+>)?)
    | (?P<repeat>[?*+]|\{(?:\d+(?:,\d*)?|,\d+)\})\?? | (?P<anchor>[$^]|\\[AzZ])
    | \\x[0-9a-fA-F]{2} | \\[xu]\{\w+\} | \\u[0-9a-fA-F]{4} | \\U[0-9a-fA-F]{8} | \\.
    | \[\^?\]?(?:\\.|[^\]\\])*\] | .""",
    re.VERBOSE | re.DOTALL,
)
# Python's `re` would take these for something else: nested classes, and word boundaries.
_MISREAD = re.compile(r"\\[bB]|\[(?:\\.|[^\\])*?(?:\[|&&|--|~~).*", re.DOTALL)
_BRACED = re.compile(r"(\\\\)|\\[xu]\{([0-9a-fA-F]{1,6})\}")
_BEYOND_JSON = re.compile(r"(\\\\)|\\(')|\\x")
# JSON escapes the control characters, the quote and the backslash.
_ESCAPED = {chr(code): json.dumps(chr(code))[1:-1] for code in (*range(0x20), 0x22, 0x5C)}

_INT, _EXPONENT = "[0-9]+", "[eE][+-]?[0-9]+"
_DECIMAL = rf"(?:{_INT}\.[0-9]*|\.{_INT})"
_FLOAT = f"(?:{_INT}{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"(?:{_FLOAT}|{_INT})"}
# The terminals that a grammar can import from Lark's `common`.
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?{regex}" for name, regex in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
}


def enclosed_gbnf(source: str, is_regex: bool, enclosure: Enclosure) -> str:
    """Return GBNF for the text and its ending, or raise a ValueError that names the fault."""
    writer = _GbnfWriter(enclosure.escaped)
    rules = [f"lark-start ::= {writer.regex(source)}"] if is_regex else writer.lark(source)
    skipped = f"({' | '.join(writer.ignored)})*" if writer.ignored else '""'
    root = f"root ::= lark-start skipped {_text(enclosure.ending)}"
    return "\n".join([root, f"skipped ::= {skipped}", *rules])


class _GbnfWriter:
    """Writes token for token, since both notations group, repeat and choose in the same way."""

    def __init__(self, escaped: bool) -> None:
        self.ignored: list[str] = []
        self._escaped = escaped

    def lark(self, source: str) -> list[str]:
        rules: dict[str, str] = {}
        name = ""
        for line in filter(None, map(str.strip, source.removeprefix("\ufeff").split("\n"))):
            if definition := _DEFINITION.fullmatch(line):
                name = definition[1]
                rules[name] = self._expansion(definition[2], skips=name != name.upper())
            elif line.startswith("|") and name:
                rules[name] += self._expansion(line, skips=name != name.upper())
            elif line.startswith("%ignore"):
                self.ignored.append(self._expansion(line.removeprefix("%ignore"), skips=False))
            elif imported := _IMPORT.fullmatch(line):
                for each in re.findall(r"\w+", imported[1] or imported[3]):
                    if each not in _COMMON:
                        raise ValueError(f"common.{each[:40]} cannot be imported")
                    rules[imported[2] or each] = self.regex(_COMMON[each])
            elif not line.startswith(("//", "#")):
                raise ValueError(f"this line of the grammar is not supported: {line[:80]}")
        return [f"lark-{name} ::= ({body})" for name, body in rules.items()]

    def regex(self, pattern: str, flags: str = "") -> str:
        parts, scopes = [], [flags]
        for found in _REGEX_TOKEN.finditer(pattern):
            if found["scope"]:
                on, _, off = found["flags"].partition("-")
                outer = scopes[-1] if found["scope"] == ":" else scopes.pop()
                scopes.append("".join(sorted({*outer, *on} - {*off})))
                parts.append("(" * (found["scope"] == ":"))
            elif found["opening"]:
                scopes.append(scopes[-1])
                parts.append("(")
            elif found[0] == ")" and len(scopes) > 1:
                scopes.pop()
                parts.append(")")
            elif found["repeat"] or found[0] == "|":
                if found["repeat"] and parts[-1:] in ([], ["("], ["|"]):
                    raise ValueError(
                        f"the regex {pattern[:80]} has a look-around or a stray {found[0]}"
                    )
                parts.append((found["repeat"] or "|").replace("{,", "{0,"))
            elif found["anchor"]:  # At either end it says nothing, since the whole text must match.
                if not _is_at_an_end(pattern, found):
                    raise ValueError(f"the regex {pattern[:80]} has {found[0]} inside it")
            else:
                parts.append(self._one_of(_ranges(found[0], scopes[-1])))
        if len(scopes) > 1:
            raise ValueError(f"the regex {pattern[:80]} leaves a parenthesis open")
        return f"({' '.join(parts)})"

    def _expansion(self, text: str, skips: bool) -> str:
        """Write a rule's body. With `skips`, ignored text may come before each terminal."""
        parts = []
        for found in _LARK_TOKEN.finditer(text):
            if found["other"]:
                raise ValueError(f"this part of the grammar is not supported: {found[0][:80]}")
            if found["sign"]:
                parts.append({"[": "(", "]": ")?"}.get(found[0], found[0]))
            elif found["least"]:
                parts.append(f"{{{found['least']},{found['most'] or found['least']}}}")
            elif found["name"] and found[0] != found[0].upper():
                parts.append(f"lark-{found[0]}")
            elif not found["nothing"]:
                parts.append(f"({'skipped ' * skips}{self._terminal(found)})")
        return " ".join(parts)

    def _terminal(self, found: re.Match[str]) -> str:
        if found["name"]:
            return f"lark-{found[0]}"
        if found["regex"]:
            return self.regex(found["regex"], found["flags"])
        if found["low"]:
            low, high = (re.escape(_unquoted(found[end])) for end in ("low", "high"))
            return self.regex(f"[{low}-{high}]")
        text = _unquoted(found["string"])
        if found["any_case"]:
            return self.regex(re.escape(text), "i")
        return _text("".join(_ESCAPED.get(c, c) for c in text) if self._escaped else text)

    def _one_of(self, ranges: list[tuple[str, str]]) -> str:
        escapes = []
        for character, escape in _ESCAPED.items() if self._escaped else ():
            for low, high in (each for each in ranges if each[0] <= character <= each[1]):
                around = (low, chr(max(ord(character) - 1, 0))), (chr(ord(character) + 1), high)
                kept = [(a, b) for a, b in around if a <= b and character not in (a, b)]
                ranges = [each for each in ranges if each != (low, high)] + kept
                escapes.append(_text(escape))
        spans = "".join(f"{_spelled(low)}-{_spelled(high)}" for low, high in ranges)
        return f"({' | '.join([f'[{spans}]'] * bool(spans) + escapes)})"


def _is_at_an_end(pattern: str, anchor: re.Match[str]) -> bool:
    """Say whether nothing but flags or another alternative of the whole lies beyond an anchor."""
    if anchor[0] in ("^", r"\A"):
        beyond = pattern[: anchor.start()]
        is_outermost = beyond.endswith("|") and beyond.count("(") == beyond.count(")")
        return is_outermost or bool(re.fullmatch(r"(\(\?[a-z-]+\)|\((\?[a-z-]*:)?)*", beyond))
    beyond = pattern[anchor.end() :]
    is_outermost = beyond.startswith("|") and beyond.count("(") == beyond.count(")")
    return is_outermost or not beyond.strip(")")


@cache
def _ranges(atom: str, flags: str) -> list[tuple[str, str]]:
    """Return the first and last character of each run that one atom of a regex matches."""
    if "i" not in flags and re.fullmatch(r"[^.[)\\]|\\\W", atom):
        return [(atom[-1], atom[-1])]
    spelled = _BRACED.sub(lambda found: found[1] or f"\\U{int(found[2], 16):08x}", atom)
    try:
        if _MISREAD.fullmatch(atom) or atom == ")":
            raise re.error("it is not one class of characters")
        runs = re.finditer(f"(?{flags}:{spelled})+", _all_characters())
    except re.error as error:
        raise ValueError(f"{atom[:80]} is not supported in a regex: {error.msg}") from None
    if not (ranges := [(chr(run.start()), chr(run.end() - 1)) for run in runs]):
        raise ValueError(f"{atom[:80]} matches no character")
    return ranges


@cache
def _all_characters() -> str:
    return array("I", range(LAST_CHARACTER + 1)).tobytes().decode("utf-32", "surrogatepass")


def _unquoted(string: str) -> str:
    """Read a string as JSON, which lacks only the escapes \\xNN and \\'."""
    spelled = _BEYOND_JSON.sub(lambda found: found[1] or found[2] or "\\u00", string)
    try:
        return str(json.loads(spelled, strict=False))
    except ValueError:
        raise ValueError(f"the string {string[:80]} has an unknown escape") from None


def _text(characters: Iterable[str]) -> str:
    return f'"{"".join(map(_spelled, characters))}"'


def _spelled(character: str) -> str:
    return f"\\U{ord(character):08x}"
