"""Reads small UTF-8 text files, with errors that name the file."""

import json
import os
import reprlib
from pathlib import Path
from typing import Any

from outrider.api.errors import ModelError, OutriderError

LFS_POINTER = b"version https://git-lfs"


def lfs_advice(label: object) -> str:
    return f"{label} is only a Git LFS pointer; run `git lfs pull` in its repository"


def read_text(path: str | Path, failure: type[OutriderError], max_bytes: int = -1) -> str:
    """Read a file, which may have a byte-order mark and any kind of line ending."""
    try:
        # Path's own expanduser raises an error for an unknown user.
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:  # noqa: PTH111, PTH123
            text = file.read(max_bytes)
            if file.read(1):
                raise failure(f"{path} is larger than the limit of {max_bytes >> 10} KiB")
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise failure(f"{path} is not UTF-8 text; save it as UTF-8")
    if text.startswith(LFS_POINTER.decode()):
        raise failure(lfs_advice(path))
    return text


def read_model_json(path: Path, unique_keys: bool = False) -> dict[str, Any]:
    """Read a JSON object. With `unique_keys`, a key that has two different values is an error."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                values = " and as ".join(map(reprlib.repr, (found[key], value)))
                raise ModelError(f"{path} gives {reprlib.repr(key)} twice, as {values}; delete one")
            found[key] = value
        return found

    text = read_text(path, ModelError)
    try:
        content = json.loads(text, object_pairs_hook=without_conflicts if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
