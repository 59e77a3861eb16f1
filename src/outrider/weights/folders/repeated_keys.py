"""Notices a setting that an edit has given twice, of which JSON readers keep only the last."""

import json
import reprlib
from functools import partial
from pathlib import Path
from typing import Any

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json, read_text
from outrider.weights.listing import Listing

_EDITED_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")


def refuse_repeated_keys(listing: Listing) -> None:
    """For a user's own folder. A hub model cannot be edited, and was tested with the last value."""
    for path in (listing.folder / name for name in _EDITED_FILES if name in listing.names):
        read_model_json(path)  # This names any other fault.
        json.loads(read_text(path, ModelError), object_pairs_hook=partial(_object_of, path))


def _object_of(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            values = " and as ".join(reprlib.repr(each) for each in (found[key], value))
            raise ModelError(f"{path} gives {reprlib.repr(key)} twice, as {values}; delete one")
        found[key] = value
    return found
