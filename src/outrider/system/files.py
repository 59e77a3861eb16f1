"""Reads small text files however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from outrider.api.errors import ModelError, OutriderError

LFS_POINTER = b"version https://git-lfs"


def lfs_advice(label: object) -> str:
    return f"{label} is only a Git LFS pointer; run `git lfs pull` in its repository"


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 with its byte-order mark, and any kind of line ending."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, failure: type[OutriderError], max_bytes: int | None = None) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes and max_bytes + 1)
        if max_bytes and len(data) > max_bytes:
            raise failure(f"{path} is larger than the limit of {max_bytes >> 10} KiB")
        if data.startswith(LFS_POINTER):
            raise failure(lfs_advice(path))
        return decode_text(data)
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise failure(f"{path} is not UTF-8 text (see byte {error.start})") from None


def read_model_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, ModelError))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
