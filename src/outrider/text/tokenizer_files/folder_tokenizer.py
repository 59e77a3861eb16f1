"""Loads the tokenizer, end tokens and chat templates of a folder, as transformers does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from outrider.api.errors import ModelError, first_line
from outrider.system.files import read_model_json, read_text
from outrider.text.tokenizer import Tokenizer, set_bos_and_eos
from outrider.text.tokenizer_files.byte_level import GPT2, KIMI, QWEN2, byte_level_backend
from outrider.text.tokenizer_files.encoder_tokenizers import set_pair_template, wordpiece_backend
from outrider.text.tokenizer_files.tiktoken_file import merges_by_rank, read_ranks

# The oldest folders name neither their tokenizer's class nor its tokens.
_CLASS_OF_MODEL = {
    **dict.fromkeys(("gpt2", "opt"), "GPT2Tokenizer"),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    "bert": "BertTokenizer",
}
_IMPLIED_NAMES = {
    "GPT2Tokenizer": ("bos_token", "eos_token", "unk_token"),
    "Qwen2Tokenizer": ("eos_token", "unk_token", "pad_token"),
}
_KIMI_RESERVED_TOKENS = 256
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PRE_TOKENIZER_BY_CLASS = {"GPT2Tokenizer": GPT2, "Qwen2Tokenizer": QWEN2}
_PROCESSOR_FILE = "chat_template.json"
_TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}


def load_folder_tokenizer(folder: Path) -> Tokenizer:
    settings = _read_settings(folder)
    try:
        backend = _load_backend(folder, settings)
    except ModelError:
        raise
    except Exception as error:  # Any setting may be of any type, and the library raises Exception.
        raise ModelError(f"{folder} has a damaged tokenizer: {first_line(error)}") from None
    named = {name: _token_text(token) for name, token in _named_tokens(settings).items()}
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
    if (folder / "vocab.txt").is_file() and settings["tokenizer_class"] == "BertTokenizer":
        return _from_wordpiece_list(folder, settings)
    if (folder / "tiktoken.model").is_file():
        return _from_tiktoken(folder, settings)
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
    special = _special_tokens(settings)
    numbered = [token for _, token in sorted(_numbered_tokens(folder, settings, special).items())]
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
    vocabulary = _read_ids(folder / "vocab.json")
    merges = _read_merges(folder / "merges.txt", vocabulary)
    special = _special_tokens(settings)
    numbered = _numbered_tokens(folder, settings, special)
    vocabulary |= {token.content: index for index, token in numbered.items()}
    backend = byte_level_backend(vocabulary, merges, config, bool(settings.get("add_prefix_space")))
    added = special | {token.content: token for token in numbered.values()}
    backend.add_tokens(list(added.values()))

    def token_to_add(name: str) -> int | None:
        text = _token_text(settings.get(name))
        return backend.token_to_id(text) if settings.get(f"add_{name}") else None

    set_bos_and_eos(backend, token_to_add("bos_token"), token_to_add("eos_token"))
    return backend


def _from_tiktoken(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Load Kimi's tiktoken.model. Its pre-tokenizer is in code, so another model's is unknown."""
    if (kind := settings["tokenizer_class"]) != "TikTokenTokenizer":
        raise ModelError(
            f"{folder} has no tokenizer.json, and tiktoken.model is read only for Kimi's "
            f"tokenizer_class, TikTokenTokenizer, not {kind or 'an unnamed one'}"
        )
    ranks = read_ranks(folder / "tiktoken.model")
    numbered = _numbered_tokens(folder, settings, _special_tokens(settings))
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED_TOKENS)
    if stray := [index for index in numbered if index not in reserved]:
        raise ModelError(
            f"{folder}: tiktoken.model has {len(ranks):,} tokens, "
            f"so tokenizer_config.json cannot add one with the id {stray[0]}"
        )
    added = {i: AddedToken(f"<|reserved_token_{i}|>", special=True) for i in reserved} | numbered
    vocabulary = ranks | {token.content: index for index, token in added.items()}
    backend = byte_level_backend(vocabulary, merges_by_rank(ranks), KIMI)
    backend.add_tokens(list(added.values()))
    return backend


def _from_wordpiece_list(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    """Load vocab.txt, the only form in which older BERT models publish a tokenizer."""
    lines = read_text(folder / "vocab.txt", ModelError).removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    usual = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
    settings = usual | settings
    special = _special_tokens(settings)
    numbered = _numbered_tokens(folder, settings, special)
    vocabulary |= {token.content: index for index, token in numbered.items()}
    unknown, start, separator = (_token_text(settings[name]) for name in list(usual)[:3])
    if missing := [token for token in (unknown, start, separator) if token not in vocabulary]:
        raise ModelError(f"{folder / 'vocab.txt'} lacks the token {missing[0]}")
    backend = wordpiece_backend(
        vocabulary,
        unknown,
        settings.get("do_lower_case", True),
        settings.get("strip_accents"),
        settings.get("tokenize_chinese_chars", True),
    )
    backend.add_tokens(list((special | {t.content: t for t in numbered.values()}).values()))
    set_pair_template(backend, vocabulary[start], vocabulary[separator], like_roberta=False)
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
    listed = _optional_json(path).get("eos_token_id")
    tokens = listed if isinstance(listed, list) else [] if listed is None else [listed]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them")
    return tokens


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Return the templates by name. As in transformers, .jinja files win over the settings."""
    found = {name: folder / file for name, file in _TEMPLATE_FILES.items()}
    saved = {name: read_text(path, ModelError) for name, path in found.items() if path.is_file()}
    if "default" in saved:
        return saved
    # Mistral Small 3.1 has its template only in the file of its image processor.
    stated = settings if settings.get("chat_template") else _optional_json(folder / _PROCESSOR_FILE)
    return templates_by_name(stated.get("chat_template")) | saved


def _read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings with their defaults. `tokenizer_class` is empty if it is unknown."""
    settings = _optional_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Only then does transformers read the older file.
        settings |= _optional_json(folder / "special_tokens_map.json")
    model_type = str(_optional_json(folder / "config.json").get("model_type"))
    kind = str(settings.get("tokenizer_class") or _CLASS_OF_MODEL.get(model_type, ""))
    kind = kind.removesuffix("Fast")
    implied = dict.fromkeys(_IMPLIED_NAMES.get(kind, ()), "<|endoftext|>")
    return implied | settings | {"tokenizer_class": kind}


def _optional_json(path: Path) -> dict[str, Any]:
    return read_model_json(path) if path.is_file() else {}


def _token_text(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `bos_token`, `eos_token` and the like, which a chat template may use."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    return {name: token for name, token in named.items() if _token_text(token)}


def templates_by_name(given: object) -> dict[str, str]:
    """Parse the setting `chat_template`: the "default" template, or a list of named ones."""
    templates = {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[name] = template
    return templates


def _read_ids(path: Path) -> dict[str, int]:
    ids = read_model_json(path)
    for token, index in ids.items():
        if not isinstance(index, int) or index < 0:
            raise ModelError(f"{path} gives {token!r} the id {index!r}, which is not a token id")
    return ids


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    given = list(_named_tokens(settings).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key) or []
        given += more.values() if isinstance(more, dict) else more
    return {text: _added_token(each, special=True) for each in given if (text := _token_text(each))}


def _numbered_tokens(
    folder: Path, settings: Mapping[str, Any], special: Mapping[str, AddedToken]
) -> dict[int, AddedToken]:
    """Return the added tokens that the folder gives an id."""
    if described := settings.get("added_tokens_decoder"):
        return {
            int(index): _added_token(token, _token_text(token) in special)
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
