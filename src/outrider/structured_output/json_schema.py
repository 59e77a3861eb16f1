"""Reads references and enums from a JSON schema, for grammars and tool parsers alike."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}


def referred_to(schema: Mapping[str, Any], root: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return what the schema's `$ref` points to, if that is a schema within `root`."""
    reference = schema.get("$ref")
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, Mapping) else None


def listed_values(schema: Mapping[str, Any]) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None
