"""Loads the tokenizer, end tokens and chat templates of a Hugging Face folder."""

from pathlib import Path
from typing import Any

import tokenizers

from outrider.api.errors import ModelError, first_line
from outrider.system.files import read_text
from outrider.text.tokenizer import Tokenizer, set_bos_and_eos
from outrider.text.tokenizer_files import hf_settings as hf
from outrider.text.tokenizer_files.byte_level import GPT2, QWEN2, byte_level_backend

_PRE_TOKENIZER_BY_CLASS = {"GPT2Tokenizer": GPT2, "Qwen2Tokenizer": QWEN2}
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def load_folder_tokenizer(folder: Path) -> Tokenizer:
    settings = hf.read_settings(folder)
    try:
        backend = _load_backend(folder, settings)
    except ModelError:
        raise
    except Exception as error:  # Any setting may be of any type, and the library raises Exception.
        raise ModelError(f"{folder} has a damaged tokenizer: {first_line(error)}") from None
    named = {name: hf.token_text(token) or "" for name, token in hf.named_tokens(settings).items()}
    end_tokens = _listed_end_tokens(folder / "config.json")
    end_tokens += _listed_end_tokens(folder / "generation_config.json")
    if "eos_token" in named and (token := backend.token_to_id(named["eos_token"])) is not None:
        end_tokens.append(token)
    templates = _chat_templates(folder, settings)
    return Tokenizer(
        backend, end_tokens, named, templates.get("default"), templates.get("tool_use")
    )


def _load_backend(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return _from_tokenizer_json(folder, settings)
    if (folder / "vocab.json").is_file():
        return _from_vocab_and_merges(folder, settings)
    if (folder / "tokenizer.model").is_file():
        raise ModelError(
            f"{folder} has tokenizer.model but no tokenizer.json: load the tokenizer with "
            "transformers and call save_pretrained to write one, or use a GGUF file of the model"
        )
    raise ModelError(f"{folder} has no tokenizer.json, nor vocab.json with merges.txt")


def _from_tokenizer_json(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Load tokenizer.json. As in transformers, the settings add tokens, but no BOS or EOS."""
    source = read_text(path := folder / "tokenizer.json", ModelError)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing more specific.
        raise ModelError(f"{path} is not a valid tokenizer: {first_line(error)}") from None
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = hf.special_tokens(settings)
    numbered = [token for _, token in sorted(hf.numbered_tokens(folder, settings, special).items())]
    if "added_tokens_decoder" not in settings:  # Only these settings overrule a token's flags.
        numbered = [token for token in numbered if token.content not in present]
    present |= {token.content for token in numbered}
    backend.add_tokens(numbered + [special[text] for text in special if text not in present])
    return backend


def _from_vocab_and_merges(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Load vocab.json and merges.txt, the form in which GPT-2 and OPT publish a tokenizer."""
    kind = settings["tokenizer_class"]
    if not (config := _PRE_TOKENIZER_BY_CLASS.get(kind)):
        raise ModelError(
            f"{folder} has no tokenizer.json, and vocab.json is read only for a tokenizer_class "
            f"of {' or '.join(_PRE_TOKENIZER_BY_CLASS)}, not {kind or 'an unnamed one'}"
        )
    vocabulary = hf.read_ids(folder / "vocab.json")
    merges = _read_merges(folder / "merges.txt", vocabulary)
    special = hf.special_tokens(settings)
    numbered = hf.numbered_tokens(folder, settings, special)
    vocabulary |= {token.content: index for index, token in numbered.items()}
    backend = byte_level_backend(vocabulary, merges, config, bool(settings.get("add_prefix_space")))
    added = special | {token.content: token for token in numbered.values()}
    backend.add_tokens(list(added.values()))

    def token_to_add(name: str) -> int | None:
        text = hf.token_text(settings.get(name)) or ""
        return backend.token_to_id(text) if settings.get(f"add_{name}") else None

    set_bos_and_eos(backend, token_to_add("bos_token"), token_to_add("eos_token"))
    return backend


def _read_merges(path: Path, vocabulary: dict[str, int]) -> list[str]:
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


def _listed_end_tokens(path: Path) -> list[int]:
    listed = hf.optional_json(path).get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them")
    return tokens


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Return the templates by name. As in transformers, .jinja files win over the settings."""
    found = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    saved = {name: read_text(path, ModelError) for name, path in found.items() if path.is_file()}
    listed = {} if "default" in saved else hf.templates_by_name(settings.get("chat_template"))
    return listed | saved
