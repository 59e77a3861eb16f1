"""Parses the values of settings. Every source gives text, so `8080` and `"8080"` are the same."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from outrider.api.controls import unquoted
from outrider.api.durations import seconds_of

# A raw value is text, or lists and mappings of text.
Raw = str | list[Any] | dict[str, Any]

TRUTHS: dict[str, bool | None] = {
    **dict.fromkeys(("1", "true", "yes", "on", "enabled"), True),
    **dict.fromkeys(("0", "false", "no", "off", "disabled"), False),
    "auto": None,
}
_MULTIPLIERS = {"k": 1000, "K": 1 << 10, "m": 10**6, "M": 1 << 20}
_SHOWN_CHARACTERS = 300
_MOST_MODELS = 200


class ValueKind(NamedTuple):
    """Says how to read a value, how many `words` it takes, and whether repeating it `adds_up`.

    `read` returns None for the default, and raises a ValueError that says what it expects.
    """

    read: Callable[[Raw], Any]
    words: Literal["none", "one", "several"] = "one"
    adds_up: bool = False


class _RepeatedKey(str):
    """Equals no other string, so a dictionary keeps it beside the key that it repeats."""

    __eq__, __hash__ = object.__eq__, object.__hash__


def with_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dictionary whose `items` are all the pairs, where `dict` would drop repeated keys."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        content[_RepeatedKey(key) if key in content else key] = value
    return content


def parse_json(text: str) -> Any:
    """Parse JSON, leaving numbers as text and keeping repeated keys."""
    return json.loads(
        text, object_pairs_hook=with_repeats, parse_int=str, parse_float=str, parse_constant=str
    )


def as_raw(value: Any) -> Raw:
    """Turn JSON's booleans and nulls into text."""
    return str(value).lower() if isinstance(value, bool) else "" if value is None else value


def shown(raw: Raw) -> str:
    text = raw if isinstance(raw, str) else json.dumps(raw)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def one_of(*choices: str) -> ValueKind:
    def read(raw: Raw) -> str:
        word = _text(raw).strip().lower()
        # A program that rewrites YAML turns a bare `off` into `false`.
        word = "off" if word == "false" else word
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word

    return ValueKind(read)


def _text(raw: Raw) -> str:
    if not isinstance(raw, str) or "\0" in raw:
        raise ValueError("a single value")
    return raw


def _texts(raw: Raw) -> list[str]:
    return [_text(as_raw(each)) for each in raw] if isinstance(raw, list) else [_text(raw)]


def _entries(raw: Raw) -> list[str]:
    return [entry.strip() for text in _texts(raw) for entry in text.split(",")]


def _origins(raw: Raw) -> list[str]:
    """Read origins between commas, or in a JSON list as vLLM takes them."""
    lists = (text.strip().removeprefix("[").removesuffix("]") for text in _texts(raw))
    return re.findall(r"""[^\s,"']+""", " ".join(lists))


def _whole(raw: Raw) -> int:
    if not (match := re.fullmatch(r"([+-]?\d{1,18})(\.0*)?", unquoted(_text(raw)))):
        raise ValueError("a whole number")
    return int(match[1])


def _count_or_default(raw: Raw) -> int | None:
    if (text := unquoted(_text(raw))).lower() in ("-1", "auto"):
        return None
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text):
        return int(float(match[1]) * _MULTIPLIERS[match[2]])
    return _whole(text)


def _number(raw: Raw) -> float:
    try:
        number = float(unquoted(_text(raw)))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    return number


def _duration(raw: Raw) -> float:
    try:
        return seconds_of(unquoted(_text(raw)))
    except ValueError:
        raise ValueError("a duration like 90s, 5m or 1h30m, or -1 for no end") from None


def _size(raw: Raw) -> int | None:
    """Read bytes. GB and G are powers of 1000, and GiB and Gi of 1024, as in Kubernetes."""
    if (text := unquoted(_text(raw)).lower()) == "auto":
        return None
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([kmgt])(i?)b?", text)):
        raise ValueError("a size with its unit, like 8GB or 512MiB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def _models(raw: Raw) -> list[str | dict[str, Any]]:
    """Read names, and mappings that hold a model with its own settings."""
    entries = _entries(raw) if isinstance(raw, str) else raw
    if not (isinstance(entries, list) and 0 < len(entries) <= _MOST_MODELS):
        raise ValueError(f"a list of 1 to {_MOST_MODELS} models, each after a `- ` in YAML")
    return [each if isinstance(each, dict) else _text(as_raw(each)) for each in entries]


def _scaled_adapters(raw: Raw) -> list[dict[str, Any]]:
    """Read PATH or PATH:SCALE, between commas."""
    adapters = []
    for entry in _entries(raw):
        if not (match := re.fullmatch(r"(.+?)(?::([+-]?(?:\d+\.?\d*|\.\d+)(?:e-?\d)?))?", entry)):
            raise ValueError("PATH or PATH:SCALE")
        adapters.append({"path": match[1], "scale": float(match[2] or 1)})
    return adapters


def _named_adapters(raw: Raw) -> list[dict[str, Any]]:
    """Read NAME=PATH, or an object with a `name` and a `path`, as vLLM does."""
    adapters = []
    for entry in raw if isinstance(raw, list) else [raw]:
        if isinstance(entry, dict) or unquoted(_text(entry)).startswith("{"):
            keys = json_object('{"name": "sql", "path": "sql-lora"}').read(entry)
            name, path = (_text(keys.get(key) or "") for key in ("name", "path"))
        else:
            name, _, path = entry.partition("=")
        if not (name.strip() and path.strip()):
            raise ValueError("NAME=PATH, or an object with a name and a path")
        adapters.append({"name": name.strip(), "path": path.strip()})
    return adapters


def _truth(raw: Raw) -> bool | None:
    if (word := unquoted(_text(raw)).lower()) not in TRUTHS:
        raise ValueError("true or false")
    return TRUTHS[word]


def _float_type(raw: Raw) -> str | None:
    """Read a float type, by our name or by vLLM's."""
    name = _text(raw).strip().lower()
    return {"auto": None, "half": "float16", "float": "float32"}.get(name, name)


def _table(raw: Raw) -> str:
    """Write a list or a mapping in the text form that `PlannerControls` reads."""
    if isinstance(raw, dict):
        return ",".join(f"{key}:{_text(value)}" for key, value in raw.items())
    if isinstance(raw, list) and raw and all(isinstance(row, list) for row in raw):
        return f"[{','.join(f'[{_joined(row)}]' for row in raw)}]"
    return _joined(raw)


def _joined(raw: Raw) -> str:
    return ",".join(text.removesuffix(".0") for text in _texts(raw))


def json_object(example: str) -> ValueKind:
    """Make the kind of a flag that holds a JSON object, such as `example`."""

    def read(raw: Raw) -> dict[str, Any]:
        try:
            content = parse_json(unquoted(raw)) if isinstance(raw, str) else raw
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise ValueError(f"a JSON object, in single quotes in a shell, like '{example}'")
        return content

    return ValueKind(read)


def _variables(raw: Raw) -> dict[str, Any] | None:
    """Read a JSON object whose values keep their types. A config file has given them as text."""

    def typed(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): typed(each) for key, each in value.items()}
        if isinstance(value, list):
            return [*map(typed, value)]
        if str(value).lower() in ("true", "false", "yes", "no", "on", "off"):  # as in YAML
            return TRUTHS[str(value).lower()]
        with contextlib.suppress(ValueError, TypeError):
            return json.loads(value)
        return value

    if raw == "":
        return None
    content = json_object('{"enable_thinking": false}').read(raw)
    return dict(json.loads(unquoted(raw)) if isinstance(raw, str) else typed(content)) or None


TEXT = ValueKind(_text)
WHOLE = ValueKind(_whole)
COUNT_OR_DEFAULT = ValueKind(_count_or_default)
NUMBER = ValueKind(_number)
DURATION = ValueKind(_duration)
SIZE = ValueKind(_size)
SWITCH = ValueKind(_truth, words="none")
FLOAT_TYPE = ValueKind(_float_type)
TABLE = ValueKind(_table)
VARIABLES = ValueKind(_variables)
NAMES = ValueKind(_entries, words="several")
KEYS = ValueKind(_entries, words="several", adds_up=True)
TEXTS = ValueKind(_texts, adds_up=True)
ORIGINS = ValueKind(_origins, adds_up=True)
MODELS = ValueKind(_models, words="several")
SCALED_ADAPTERS = ValueKind(_scaled_adapters, adds_up=True)
NAMED_ADAPTERS = ValueKind(_named_adapters, words="several", adds_up=True)
ANYTHING = ValueKind(lambda raw: raw)
