"""Translates a chat template from Go's language into Jinja, with the data that Ollama gives it.

The template is never shown any tools, so those are explained in the prompt, as for any template
that has none. What only tools would reach may therefore stay untranslated.
"""

import json
import re
import reprlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_INSIDE = rf'/\*(?>.*?\*/)|(?!/\*)(?:{_STRING}|[^"`])*?'  # a comment, or else code
_ACTION = re.compile(rf"\{{\{{(-\s)?+({_INSIDE})(\s-)?\}}\}}|\{{\{{", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|:=|[$.\w-]+|\S")
_PATH = re.compile(r"(\$\w*)?((?:\.[A-Za-z]\w*)*|\.)")
_MAX_CHARACTERS = 1 << 16
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_FUNCTIONS: dict[str, Callable[..., str]] = {
    "and": lambda first, *more: " and ".join((first, *more)),
    "or": lambda first, *more: " or ".join((first, *more)),
    "not": lambda value: f"not {value}",
    "eq": lambda value, *others: f"{value} in [{', '.join(others)}]",
    **{name: f"{{}} {sign} {{}}".format for name, sign in _COMPARISONS.items()},
    "len": lambda value: f"{value} | length",
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
    "slice": lambda value, start="", end="": f"{value}[{start}:{end}]",
    "print": lambda *values: f"[{', '.join(values)}] | join",
    "printf": lambda form, *values: f"{form} | replace('%v', '%s') | format({', '.join(values)})",
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
}
_THINK = (
    "Think=enable_thinking | default(false), IsThinkSet=enable_thinking is defined, "
    "ThinkLevel=reasoning_effort | default('')"
)
# `v` holds every variable, since Jinja forgets what a loop assigns to a plain one.
# Ollama joins neighbouring messages that have one role.
_PRELUDE = (
    "{% set v = namespace(all=[], System='', Prompt='', Response='') %}{% for m in messages %}"
    "{% set joins = v.all and v.all[-1].Role == m.role %}"
    "{% set text = (v.all[-1].Content ~ '\\n\\n' if joins else '') ~ m.content %}"
    "{% set v.all = (v.all[:-1] if joins else v.all) + [{'Role': m.role, 'Content': text}] %}"
    "{% endfor %}"
)
_ALL_MESSAGES = (
    "{% set system = v.all | selectattr('Role', '==', 'system') | join('\\n\\n', 'Content') %}"
    "{% set root = dict(common, System=system, Messages=v.all, Response='') %}"
)
_ONE_TURN = "{% set root = dict(common, System=v.System, Prompt=v.Prompt, Response=v.Response) %}"
_IF_A_TURN_ENDS = (
    "{% for m in v.all %}"
    "{% if m.Role == 'system' and (v.Prompt or v.Response) or m.Role == 'user' and v.Response %}"
)
_NEXT_TURN = (
    "{% set v.System = '' %}{% set v.Prompt = '' %}{% set v.Response = '' %}{% endif %}"
    "{% if m.Role == 'system' %}{% set v.System = m.Content %}"
    "{% elif m.Role == 'user' %}{% set v.Prompt = m.Content %}"
    "{% elif m.Role == 'assistant' %}{% set v.Response = m.Content %}{% endif %}{% endfor %}"
)


class GoTemplateError(ValueError):
    """Says what a template does that cannot be translated, as the rest of a sentence."""


def as_jinja(source: str) -> str:
    if len(source) > _MAX_CHARACTERS:
        raise GoTemplateError(f"is longer than {_MAX_CHARACTERS:,} characters")
    try:
        done = _Translator(source)
    except RecursionError:
        raise GoTemplateError("is nested too deeply") from None
    # A template that mentions thinking is taken for that of a model that reasons.
    prelude = _PRELUDE + f"{{% set common = dict({_THINK * ('Think' in source)}) %}}"
    if done.reads_messages:
        return prelude + _ALL_MESSAGES + done.text
    # The older kind writes one turn. Ollama repeats it, and ends the last at its response.
    turn = done.text if done.up_to_response else done.text + "{{ root.Response }}"
    last = done.up_to_response or turn
    return prelude + _IF_A_TURN_ENDS + _ONE_TURN + turn + _NEXT_TURN + _ONE_TURN + last


@dataclass
class _Block:
    """Describes an open `if`, `with` or `range`: its Jinja `end`, and what names mean inside it."""

    end: str
    dot: str
    variables: dict[str, str] = field(default_factory=dict)
    is_chained: bool = False  # It came from `else if`, and ends with the block before it.


class _Translator:
    def __init__(self, source: str) -> None:
        self.text, self.up_to_response, self.reads_messages = "", "", False
        self._blocks, self._names = [_Block("", "root", {"$": "root"})], 0
        start, trims = 0, False
        for action in _ACTION.finditer(source):
            if action[2] is None:
                raise GoTemplateError("has an action that never ends")
            self._literal(source[start : action.start()], trims, bool(action[1]))
            start, trims = action.end(), bool(action[3])
            if not action[2].startswith("/*"):
                self._action(deque(words := _WORD.findall(action[2])))
                if not self.up_to_response and ".Response" in words:
                    ends = (block.end for block in reversed(self._blocks))
                    self.up_to_response = self.text + "".join(ends)
        self._literal(source[start:], trims, False)
        if len(self._blocks) > 1:
            raise GoTemplateError("lacks an end")

    def _literal(self, text: str, trims_start: bool, trims_end: bool) -> None:
        text = text.lstrip(" \t\r\n") if trims_start else text
        if text := text.rstrip(" \t\r\n") if trims_end else text:
            self.text += f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"

    def _action(self, words: deque[str], is_chained: bool = False) -> None:
        keyword = words[0] if words else ""
        if keyword in ("define", "template", "block"):
            raise GoTemplateError(f"uses `{keyword}`")
        if keyword not in ("if", "with", "range", "else", "end", "break", "continue"):
            is_assignment = bool({":=", "="} & {*words})
            value = self._assigned(words)
            if not is_assignment:
                self.text += f"{{% set x = {value} %}}{{{{ x | lower if x is boolean else x }}}}"
            return
        words.popleft()
        if keyword in ("if", "with", "range"):
            self._open(keyword, words, is_chained)
        elif len(self._blocks) == 1:
            raise GoTemplateError(f"has a stray `{keyword}`")
        elif keyword == "else":
            self.text += "{% else %}"
            self._blocks[-1].dot = self._blocks[-2].dot
            if words:
                self._action(words, is_chained=True)
        elif keyword == "end":
            while (block := self._blocks.pop()).is_chained:
                self.text += block.end
            self.text += block.end
        else:
            self.text += f"{{% {keyword} %}}"

    def _open(self, keyword: str, words: deque[str], is_chained: bool) -> None:
        self._blocks.append(block := _Block("{% endif %}", self._blocks[-1].dot, {}, is_chained))
        if keyword != "range":
            value = self._assigned(words)
            self.text += f"{{% if {value} %}}"
            block.dot = value if keyword == "with" else block.dot
            return
        declared = [words.popleft() for _ in range(words.index(":=") + 1 if ":=" in words else 0)]
        items, block.end = self._pipeline(words), "{% endfor %}"
        block.dot = self._new_name()
        self.text += f"{{% for item in {items} %}}{{% set {block.dot} = item %}}"
        for name, value in zip(declared[-2::-2], ("item", "loop.index0"), strict=False):
            block.variables[name] = self._new_name()
            self.text += f"{{% set {block.variables[name]} = {value} %}}"

    def _assigned(self, words: deque[str]) -> str:
        """Translate a pipeline, and any assignment of it to a variable."""
        if len(words) < 2 or words[1] not in (":=", "="):
            return self._pipeline(words)
        name, sign, value = words.popleft(), words.popleft(), self._pipeline(words)
        if sign == ":=":
            self._blocks[-1].variables[name] = self._new_name()
        self.text += f"{{% set {self._variable(name)} = {value} %}}"
        return self._variable(name)

    def _pipeline(self, words: deque[str], is_inner: bool = False) -> str:
        piped: list[str] = []
        while True:
            function = words.popleft() if words and words[0].isalpha() else None
            values = []
            while words and words[0] not in ("|", ")"):
                values.append(self._operand(words))
            piped = [_call(function, values + piped)]
            if (ending := words.popleft() if words else "") != "|":
                if is_inner != (ending == ")"):
                    raise GoTemplateError("has unbalanced parentheses")
                return piped[0]

    def _operand(self, words: deque[str]) -> str:
        if (word := words.popleft()) == "(":
            return self._pipeline(words, is_inner=True)
        if word[0] in '"`' and len(word) > 1:
            return json.dumps(_unquoted(word), ensure_ascii=False)
        if re.fullmatch(r"-?[0-9]{1,9}", word):
            return str(int(word))
        if word.isalpha():
            return _call(word, [])
        if not (path := _PATH.fullmatch(word)):
            raise GoTemplateError(f"has {reprlib.repr(word)} where a value belongs")
        fields = [name for name in path[2].split(".") if name]
        self.reads_messages |= "Messages" in fields
        start = self._variable(path[1]) if path[1] else self._blocks[-1].dot
        return start + "".join(f"['{name}']" for name in fields)

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise GoTemplateError(f"never declares {reprlib.repr(name)}")

    def _new_name(self) -> str:
        self._names += 1
        return f"v.n{self._names}"


def _call(function: str | None, values: list[str]) -> str:
    if function is None and len(values) == 1:
        return values[0]
    if function in _CONSTANTS:
        return _CONSTANTS[function]
    try:
        return f"({_FUNCTIONS[function or ''](*values)})"
    except (KeyError, TypeError, IndexError):
        return f"raise_exception('it calls {function or 'a method'}, which only Ollama has')"


def _unquoted(word: str) -> str:
    try:
        return word[1:-1] if word[0] == "`" else str(json.loads(word, strict=False))
    except ValueError:
        raise GoTemplateError(f"has the invalid string {reprlib.repr(word)}") from None
