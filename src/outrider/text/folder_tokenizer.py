"""The tokenizer, end tokens and chat template of a Hugging Face folder."""

from pathlib import Path
from typing import Any

import tokenizers

from outrider.core.errors import ModelError, first_line
from outrider.core.files import read_model_json, read_text
from outrider.text.tokenizer import Tokenizer

_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token")


def load_folder_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise ModelError(f"{folder} has no tokenizer.json")
    source = read_text(path, ModelError)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path} is not a valid tokenizer: {first_line(error)}") from None

    settings = _optional(folder / "special_tokens_map.json")
    settings |= _optional(folder / "tokenizer_config.json")
    named = {name: text for name in _TOKEN_NAMES if (text := _token_text(settings.get(name)))}
    end_tokens = _listed_end_tokens(folder / "config.json")
    end_tokens += _listed_end_tokens(folder / "generation_config.json")
    if "eos_token" in named and (token := backend.token_to_id(named["eos_token"])) is not None:
        end_tokens.append(token)
    templates = _chat_templates(folder, settings)
    return Tokenizer(
        backend, end_tokens, named, templates.get("default"), templates.get("tool_use")
    )


def _optional(path: Path) -> dict[str, Any]:
    return read_model_json(path) if path.is_file() else {}


def _token_text(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _listed_end_tokens(path: Path) -> list[int]:
    listed = _optional(path).get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them")
    return tokens


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").is_file():
        return {"default": read_text(folder / "chat_template.jinja", ModelError)}
    given, templates = settings.get("chat_template"), {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates
