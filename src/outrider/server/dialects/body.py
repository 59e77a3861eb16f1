"""Parses a JSON body, and refuses invalid fields and unknown ones meant to change the reply."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outrider.api.errors import RequestError
from outrider.server.dialects.foreign_fields import CONTAINERS, NESTED_FIELDS, Foreign

MAX_UNKNOWN_NAMES = 10_000
_LONGEST_NAME = 40
# In names up to the first length, another letter makes another word. From the second length on,
# a name is still recognised with two mistakes.
_SHORT_NAME, _LONG_NAME = 4, 10
_EMPTY: tuple[object, ...] = (None, "", [], {})
# Real fields of other APIs that change nothing here, though they look like ours.
_LOOKALIKES = ("speed", "mode", "models", "context", "store")

Item = TypeVar("Item")
# Stop at a list's first bad item: describing millions of them takes gigabytes.
ListOf = Annotated[list[Item], Field(fail_fast=True)]

# For these, any one of pydantic's complaints would mention only one of the forms.
_UNIONS = {
    "prompt": "text or a list of token ids, or a list of such prompts",
    "stop": "a string or a list of strings",
    "logprobs": "a boolean, or for completions a number",
    "logit_bias": "an object from token ids or texts to numbers, or a list of such pairs",
    "prediction": '{"type": "content", "content": text or a list of text parts}',
}
_PLAIN_TYPES = {"str", "int", "bool", "float"}


class RequestModel(BaseModel):
    """A JSON object in a request body. It keeps its unknown fields, for `check_fields`."""

    model_config = ConfigDict(extra="allow")

    foreign_fields: ClassVar[tuple[Foreign, ...]] = ()
    # Fields that would be refused, but that this class deals with or lets pass.
    tolerated: ClassVar[tuple[str, ...]] = ()


Body = TypeVar("Body", bound=RequestModel)


def parse_body(data: bytes, body_type: type[Body]) -> Body:
    """Parse data that has passed `check_structure`.

    It is JSON whatever the content type says, since `curl -d` calls it a form.
    """
    try:
        return body_type.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _described(error) from None


def _described(error: ValidationError) -> RequestError:
    problems = error.errors(include_input=False, include_url=False)
    first = problems[0]["loc"][:1]
    # Of a union's complaints, the deepest comes from the form that was meant.
    problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    reason = problem["msg"].removeprefix("Value error, ")[:300]
    if not first:
        return RequestError(f"invalid request body: {reason}")
    param, steps = str(first[0]), problem["loc"][1:]
    if param in _UNIONS and problem["type"] not in ("missing", "too_long", "value_error"):
        reason, steps = f"Input should be {_UNIONS[param]}", ()
    return RequestError(f"{param}{''.join(map(_path_step, steps))}: {reason}", param)


def _path_step(step: Any) -> str:
    """Write one step of an error's path, leaving out pydantic's names for a union's members."""
    if isinstance(step, int):
        return f"[{step}]"
    is_field = step.isidentifier() and step.islower() and step not in _PLAIN_TYPES
    return f".{step[:100]}" if is_field else ""


def _bare(name: str) -> str:
    """Drop case and separators, so that `maxTokens`, `max-tokens` and `max_tokens` match."""
    return re.sub(r"[-_\s]", "", name.lower())


def _shortened(name: str) -> set[str]:
    return {name, *(name[:index] + name[index + 1 :] for index in range(len(name)))}


def _is_a_typo(given: str, own: str) -> bool:
    if len(own) > _SHORT_NAME:
        return True
    has_the_same_letters = len(given) != len(own) or sorted(given) == sorted(own)
    return min(len(given), len(own)) > 2 and given[0] == own[0] and has_the_same_letters


class _KnownFields:
    """Indexes the field names that one kind of object knows, to look one up in microseconds."""

    def __init__(
        self, own: Iterable[str], foreign: Iterable[Foreign] = (), tolerated: Iterable[str] = ()
    ) -> None:
        self.own = list(own)
        self.tolerated = {*tolerated, *_LOOKALIKES}
        is_a_body = "model" in self.own
        nested = [] if is_a_body else filter(self.advice, NESTED_FIELDS)
        rows = sorted((*foreign, *nested), key=lambda row: not self.advice(row))
        self._rows = {_bare(name): row for row in reversed(rows) for name in row.names.split()}
        self._rows |= {_bare(name): Foreign(name, name) for name in self.own}
        self._near: dict[str, str] = {}
        for name in self.own:
            spellings = _shortened(_bare(name))
            if len(name) >= _LONG_NAME:
                spellings = {shorter for each in spellings for shorter in _shortened(each)}
            self._near |= dict.fromkeys(spellings - self._near.keys(), name)

    def advice(self, row: Foreign) -> str | None:
        return next((it for it in row.instead.split() if it.partition(".")[0] in self.own), None)

    def meaning(self, name: str) -> Foreign | None:
        """Return what an unknown name means, if it is another server's or a typo of ours."""
        if name in self.tolerated or len(name) > _LONGEST_NAME:
            return None
        if row := self._rows.get(bare := _bare(name)):
            return row
        # Two names are near if dropping letters from each makes them the same.
        near = sorted({self._near[each] for each in _shortened(bare) & self._near.keys()})
        meant = next((own for own in near if _is_a_typo(bare, _bare(own))), None)
        return Foreign(name, meant) if meant else None


# The objects that stay plain dictionaries, since templates may read any key of theirs.
_MESSAGE = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call")
_DICTIONARIES = {
    "messages": _KnownFields(
        (*_MESSAGE, "reasoning", "reasoning_content"),
        [Foreign("prefix partial", neutral=(False,), how="use continue_final_message")],
        tolerated=["images"],
    ),
    "function": _KnownFields(["name", "arguments"]),
    "function_call": _KnownFields(["name", "arguments"]),
    "tool_calls": _KnownFields(["id", "type", "function"]),
    "chat_template_kwargs": _KnownFields(["enable_thinking", "reasoning_effort"]),
}


def check_fields(body: RequestModel, model_reasons: bool = True) -> None:
    """Raise a `RequestError` that names the first field that would be lost, and the right one."""
    meanings: dict[tuple[_KnownFields, str], Foreign | None] = {}
    for path, fields, known, unknown in _objects(body, ""):
        for name, value in unknown.items():
            if (fields, name) not in meanings:
                if len(meanings) == MAX_UNKNOWN_NAMES:
                    limit = f"the limit of {MAX_UNKNOWN_NAMES:,} unknown fields"
                    raise RequestError(f"the request body is over {limit}")
                meanings[fields, name] = fields.meaning(name)
            row = meanings[fields, name]
            if not row or (row.about_reasoning and not model_reasons):
                continue
            if value not in _EMPTY and value not in row.neutral:
                if path[:-1] in CONTAINERS and fields.advice(row):
                    row = row._replace(how="at the top level")
                _refuse_unless_repeated(path + name, value, row, fields.advice(row), known)


def _refuse_unless_repeated(
    path: str, value: object, row: Foreign, advice: str | None, known: Mapping[str, Any]
) -> None:
    """Refuse a field, unless it repeats our field's value, as clients of many servers do."""
    if advice is None:
        raise RequestError(f"{path} is not supported here; {row.how or 'leave it out'}", path)
    ours: Any = known
    for step in advice.split("."):
        ours = ours.get(step) if isinstance(ours, dict) else getattr(ours, step, None)
    if ours != value and {"effort": ours} != value:
        how = f", {row.how}" if row.how else ""
        raise RequestError(f"{path} is not a field here; use {advice}{how}", path)


_Object = tuple[str, _KnownFields, Mapping[str, Any], Mapping[str, Any]]


def _objects(value: object, path: str, field: str = "") -> Iterator[_Object]:
    """Yield each object's path, the names that it knows, and its known and unknown fields."""
    known: Mapping[str, Any]
    if isinstance(value, list):
        has_objects = value and isinstance(value[0], RequestModel | dict)
        for index, item in enumerate(value if has_objects else ()):
            yield from _objects(item, f"{path[:-1]}[{index}].", field)
        return
    if isinstance(value, RequestModel):
        fields, known, unknown = _fields_of(type(value)), vars(value), value.model_extra
        for name in CONTAINERS if unknown and not path else ():
            if unknown and isinstance(unknown.get(name), dict):
                yield f"{name}.", fields, known, unknown[name]
    elif isinstance(value, dict) and field in _DICTIONARIES:
        fields = _DICTIONARIES[field]
        known = {name: value[name] for name in fields.own if name in value}
        unknown = {name: value[name] for name in value if name not in known}
    else:
        return
    if unknown:
        yield path, fields, known, unknown
    for name, inner in known.items():
        if isinstance(inner, RequestModel | list | dict):
            yield from _objects(inner, f"{path}{name.rstrip('_')}.", name)


@cache
def _fields_of(body_type: type[RequestModel]) -> _KnownFields:
    own = (field.alias or name for name, field in body_type.model_fields.items())
    return _KnownFields(own, body_type.foreign_fields, body_type.tolerated)
