"""GPT-2's way to publish a tokenizer, which OPT keeps to: vocab.json and merges.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from outrider.core.errors import ModelError, first_line
from outrider.core.files import read_model_json, read_text
from outrider.text.loading.byte_level import GPT2, QWEN2, byte_level_backend
from outrider.text.loading.tokenizer_settings import TOKEN_NAMES, token_text
from outrider.text.tokenizer import enclose_texts

_RECIPES = {"GPT2Tokenizer": GPT2, "Qwen2Tokenizer": QWEN2}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_vocab_files(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    kind = settings["tokenizer_class"]
    if kind not in _RECIPES:
        raise ModelError(
            f"{folder} has no tokenizer.json, and vocab.json is read only for a tokenizer_class "
            f"of {' or '.join(_RECIPES)}, not {kind or 'an unnamed one'}"
        )
    vocabulary = _read_ids(folder / "vocab.json")
    merges = _read_merges(folder / "merges.txt", vocabulary)
    try:
        special = _special_tokens(settings)
        numbered = _numbered_tokens(folder, settings, special)
        vocabulary |= {token.content: index for index, token in numbered.items()}
        backend = byte_level_backend(
            vocabulary, merges, _RECIPES[kind], bool(settings.get("add_prefix_space"))
        )
        added = special | {token.content: token for token in numbered.values()}
        backend.add_tokens(list(added.values()))
    except ModelError:
        raise
    except Exception as error:  # any setting may be of any type, and the library raises Exception
        raise ModelError(f"{folder} has a damaged tokenizer: {first_line(error)}") from None
    start, end = (
        backend.token_to_id(token_text(settings.get(name)) or "")
        if settings.get(f"add_{name}")
        else None
        for name in ("bos_token", "eos_token")
    )
    enclose_texts(backend, start, end)
    return backend


def _read_ids(path: Path) -> dict[str, int]:
    ids = read_model_json(path)
    for token, index in ids.items():
        if not isinstance(index, int) or index < 0:
            raise ModelError(f"{path} gives {token!r} the id {index!r}, which is no token id")
    return ids


def _read_merges(path: Path, vocabulary: Mapping[str, int]) -> list[str]:
    merges = []
    for number, line in enumerate(read_text(path, ModelError).split("\n"), 1):
        pair = line.split()
        if not pair or line.startswith("#version"):
            continue
        if len(pair) != 2 or not all(token in vocabulary for token in (*pair, "".join(pair))):
            raise ModelError(f"{path}, line {number}: {line[:80]!r} is no merge of vocab.json")
        merges.append(" ".join(pair))
    if not merges:
        raise ModelError(f"{path} holds no merges")
    return merges


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    given: list[Any] = [settings.get(name) for name in TOKEN_NAMES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        given += more.values() if isinstance(more, dict) else more
    return {text: _added_token(each, special=True) for each in given if (text := token_text(each))}


def _numbered_tokens(
    folder: Path, settings: Mapping[str, Any], special: Mapping[str, AddedToken]
) -> dict[int, AddedToken]:
    if described := settings.get("added_tokens_decoder"):
        return {
            int(index): _added_token(token, token_text(token) in special)
            for index, token in described.items()
        }
    path = folder / "added_tokens.json"
    listed = _read_ids(path) if path.is_file() else {}
    return {index: special.get(text, AddedToken(text)) for text, index in listed.items()}


def _added_token(token: str | dict[str, Any], special: bool) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=special)
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token["content"], **flags | ({"special": True} if special else {}))
