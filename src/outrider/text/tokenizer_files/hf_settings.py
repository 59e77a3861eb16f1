"""Reads a Hugging Face folder's tokenizer settings and added tokens, as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from outrider.api.errors import ModelError
from outrider.system.files import read_model_json

# The oldest folders name neither their tokenizer's class nor its tokens.
_CLASS_OF_MODEL = {
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
}
_IMPLIED_NAMES = {
    "GPT2Tokenizer": ("bos_token", "eos_token", "unk_token"),
    "Qwen2Tokenizer": ("eos_token", "unk_token", "pad_token"),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings with their defaults. `tokenizer_class` is empty if it is unknown."""
    settings = optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Only then does transformers read the older file.
        settings |= optional_json(folder / "special_tokens_map.json")
    model_type = str(optional_json(folder / "config.json").get("model_type"))
    kind = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, ""))
    kind = kind.removesuffix("Fast")
    implied = dict.fromkeys(_IMPLIED_NAMES.get(kind, ()), "<|endoftext|>")
    return implied | settings | {"tokenizer_class": kind}


def optional_json(path: Path) -> dict[str, Any]:
    return read_model_json(path) if path.is_file() else {}


def token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `bos_token`, `eos_token` and the like, which a chat template may use."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if token_text(token)}


def templates_by_name(given: object) -> dict[str, str]:
    """Parse the setting `chat_template`: the "default" template, or a list of named ones."""
    templates = {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates


def read_ids(path: Path) -> dict[str, int]:
    ids = read_model_json(path)
    for token, index in ids.items():
        if not isinstance(index, int) or index < 0:
            raise ModelError(f"{path} gives {token!r} the id {index!r}, which is not a token id")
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
    """Return the added tokens that the folder gives an id."""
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
