"""The tokens that a folder's settings add to its vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from outrider.api.errors import ModelError, first_line
from outrider.system.files import read_model_json
from outrider.text.tokenizer_files.tokenizer_settings import named_tokens, token_text

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def add_listed_tokens(
    backend: tokenizers.Tokenizer, folder: Path, settings: Mapping[str, Any]
) -> None:
    """As in transformers, the settings add to a tokenizer.json, and overrule its flags."""
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    try:
        special = special_tokens(settings)
        numbered = [
            token for _, token in sorted(numbered_tokens(folder, settings, special).items())
        ]
        if (
            "added_tokens_decoder" not in settings
        ):  # added_tokens.json has no flags to overrule with.
            numbered = [token for token in numbered if token.content not in present]
        present |= {token.content for token in numbered}
        backend.add_tokens(numbered + [special[text] for text in special if text not in present])
    except ModelError:
        raise
    except Exception as error:  # any setting may be of any type, and the library raises Exception
        raise ModelError(f"{folder} has a damaged tokenizer: {first_line(error)}") from None


def read_ids(path: Path) -> dict[str, int]:
    ids = read_model_json(path)
    for token, index in ids.items():
        if not isinstance(index, int) or index < 0:
            raise ModelError(f"{path} gives {token!r} the id {index!r}, which is no token id")
    return ids


def special_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    given = list(named_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        given += more.values() if isinstance(more, dict) else more
    return {text: _added_token(each, special=True) for each in given if (text := token_text(each))}


def numbered_tokens(
    folder: Path, settings: Mapping[str, Any], special: Mapping[str, AddedToken]
) -> dict[int, AddedToken]:
    if described := settings.get("added_tokens_decoder"):
        return {
            int(index): _added_token(token, token_text(token) in special)
            for index, token in described.items()
        }
    path = folder / "added_tokens.json"
    listed = read_ids(path) if path.is_file() else {}
    return {index: special.get(text, AddedToken(text)) for text, index in listed.items()}


def _added_token(token: str | dict[str, Any], special: bool) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=special)
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token["content"], **flags | ({"special": True} if special else {}))
