"""What a Hugging Face folder says about its tokenizer, and what it leaves to be understood."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def read_settings(folder: Path) -> dict[str, Any]:
    """`tokenizer_class` is always among them, if only as an empty string."""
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
    """Return `bos_token` and its kin, which a chat template may use, as the settings give them."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if token_text(token)}


def templates_by_name(given: object) -> dict[str, str]:
    """From the setting `chat_template`, which is the "default" one, or a list of named ones."""
    templates = {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates
