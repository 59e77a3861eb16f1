"""Limits the size and depth of a client's JSON before it is parsed."""

import json
from typing import Any

import numpy as np

from outrider.api.errors import RequestError

MAX_NESTING = 100
# Parsed, each of these takes dozens of times the bytes that it took as text. The keys suffice for
# a bias on every token of the largest vocabularies.
MAX_CONTAINERS, MAX_KEYS, MAX_VALUES = 200_000, 300_000, 1_500_000
# The parser cannot be interrupted, and it takes longest over the fields of a body.
MAX_FIELDS = 10_000
_SLICE_BYTES = 1 << 20


def parse_within_limits(text: str, name: str) -> Any:
    """Parse JSON that came inside a string of a request. Any fault raises a `ValueError`."""
    check_structure(text.encode(errors="replace"), name)
    return json.loads(text)


def check_structure(data: bytes, name: str) -> int:
    """Refuse oversized JSON by counting its punctuation, and return the number of commas."""
    commas, brackets = data.count(b","), data.count(b"[") + data.count(b"{")
    if brackets <= MAX_NESTING and data.count(b":") + commas <= MAX_FIELDS:
        return commas
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    in_string, depth, containers, fields, keys, values = False, 0, 0, 0, 0, 0
    for start in range(0, len(text), _SLICE_BYTES):
        part = text[start : start + _SLICE_BYTES]
        quoted = np.logical_xor.accumulate(part == ord('"')) ^ in_string
        syntax = part[~quoted]
        opens = (syntax == ord("[")) | (syntax == ord("{"))
        closes = (syntax == ord("]")) | (syntax == ord("}"))
        depths = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8))
        in_string, depth = bool(quoted[-1]), depths[-1] if len(depths) else depth
        containers += int(opens.sum())
        key_depths = depths[syntax == ord(":")]
        fields, keys = fields + int((key_depths == 1).sum()), keys + len(key_depths)
        values += int((syntax == ord(",")).sum())
        for count, limit, what in (
            (depths.max(initial=0), MAX_NESTING, "levels of nesting"),
            (containers, MAX_CONTAINERS, "lists and objects"),
            (fields, MAX_FIELDS, "keys at the top level"),
            (keys, MAX_KEYS, "keys"),
            (values, MAX_VALUES, "values"),
        ):
            if count > limit:
                raise RequestError(f"{name} is over the limit of {limit:,} {what}")
    return values
