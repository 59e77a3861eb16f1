"""GPT-2's way to publish a tokenizer, which OPT keeps to: vocab.json and merges.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from outrider.api.errors import ModelError, first_line
from outrider.system.files import read_text
from outrider.text.tokenizer import enclose_texts
from outrider.text.tokenizer_files.added_tokens import numbered_tokens, read_ids, special_tokens
from outrider.text.tokenizer_files.byte_level import GPT2, QWEN2, byte_level_backend
from outrider.text.tokenizer_files.tokenizer_settings import token_text

_RECIPES = {"GPT2Tokenizer": GPT2, "Qwen2Tokenizer": QWEN2}


def read_vocab_files(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer:
    kind = settings["tokenizer_class"]
    if kind not in _RECIPES:
        raise ModelError(
            f"{folder} has no tokenizer.json, and vocab.json is read only for a tokenizer_class "
            f"of {' or '.join(_RECIPES)}, not {kind or 'an unnamed one'}"
        )
    vocabulary = read_ids(folder / "vocab.json")
    merges = _read_merges(folder / "merges.txt", vocabulary)
    try:
        special = special_tokens(settings)
        numbered = numbered_tokens(folder, settings, special)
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
