"""Parses a JSON body, and says what is wrong with an invalid one."""

from typing import Annotated, Any, TypeVar

from pydantic import Field, ValidationError

from outrider.api.errors import RequestError
from outrider.server.dialects.fields import RequestModel, check_fields

Body = TypeVar("Body", bound=RequestModel)
Item = TypeVar("Item")
# Stop at a list's first bad item: describing millions of them takes gigabytes.
ListOf = Annotated[list[Item], Field(fail_fast=True)]

# For these, any one of pydantic's complaints would mention only one of the forms.
_UNIONS = {
    "prompt": "text or a list of token ids, or a list of such prompts",
    "stop": "a string or a list of strings",
    "logprobs": "a boolean, or for completions a number",
    "logit_bias": "an object from integer token ids to numbers, or a list of such pairs",
    "prediction": '{"type": "content", "content": text or a list of text parts}',
}
_PLAIN_TYPES = {"str", "int", "bool", "float"}


def parse_body(data: bytes, body_type: type[Body], model_reasons: bool = True) -> Body:
    """Parse data that has passed `check_structure`.

    It is JSON whatever the content type says, since `curl -d` calls it a form.
    """
    try:
        body = body_type.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise _described(error) from None
    check_fields(body, model_reasons)
    return body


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
