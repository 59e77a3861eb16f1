"""The tokenizer, end tokens and chat template of a Hugging Face folder."""

from pathlib import Path
from typing import Any

import tokenizers

from outrider.api.errors import ModelError, first_line
from outrider.system.files import read_text
from outrider.text.tokenizer import Tokenizer
from outrider.text.tokenizer_files.added_tokens import add_listed_tokens
from outrider.text.tokenizer_files.tokenizer_settings import (
    named_tokens,
    optional_json,
    read_settings,
    templates_by_name,
    token_text,
)
from outrider.text.tokenizer_files.vocab_files import read_vocab_files

_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def load_folder_tokenizer(folder: Path) -> Tokenizer:
    settings = read_settings(folder)
    backend = _backend(folder, settings)
    named = {name: token_text(token) or "" for name, token in named_tokens(settings).items()}
    end_tokens = _listed_end_tokens(folder / "config.json")
    end_tokens += _listed_end_tokens(folder / "generation_config.json")
    if "eos_token" in named and (token := backend.token_to_id(named["eos_token"])) is not None:
        end_tokens.append(token)
    templates = _chat_templates(folder, settings)
    return Tokenizer(
        backend, end_tokens, named, templates.get("default"), templates.get("tool_use")
    )


def _backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").is_file():
        backend = _read_whole(folder / "tokenizer.json")
        add_listed_tokens(backend, folder, settings)
        return backend
    if (folder / "vocab.json").is_file():
        return read_vocab_files(folder, settings)
    if (folder / "tokenizer.model").is_file():
        raise ModelError(
            f"{folder} has tokenizer.model but no tokenizer.json: load the tokenizer with "
            "transformers and call save_pretrained to write one, or use a GGUF file of the model"
        )
    raise ModelError(f"{folder} has no tokenizer.json, nor vocab.json with merges.txt")


def _read_whole(path: Path) -> tokenizers.Tokenizer:
    """It alone decides on a BOS: transformers too ignores `add_bos_token` beside this file."""
    source = read_text(path, ModelError)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path} is not a valid tokenizer: {first_line(error)}") from None


def _listed_end_tokens(path: Path) -> list[int]:
    listed = optional_json(path).get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them")
    return tokens


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """As in transformers, files of their own win over the settings."""
    found = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    saved = {name: read_text(path, ModelError) for name, path in found.items() if path.is_file()}
    return saved if "default" in saved else templates_by_name(settings.get("chat_template")) | saved
