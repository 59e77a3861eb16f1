"""A repository as a checkpoint, for which only small files and headers are fetched at first."""

import sys
from dataclasses import replace

from huggingface_hub import is_offline_mode
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider.core.errors import ModelError
from outrider.core.progress import format_bytes
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders.model import ConfigCheck, open_folder
from outrider.weights.gguf.choice import Wish
from outrider.weights.gguf.model import open_gguf
from outrider.weights.hub.snapshot import Snapshot, cached_snapshot, latest_snapshot
from outrider.weights.layout import INDEXES, folder_weights, gguf_weights, is_folder_model

_DEFAULT_TAG = "Q4_K_M"  # as for llama.cpp's -hf
_SETTINGS = ("config.json", "tokenizer_config.json")
_OPTIONAL = (
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_OLD_TOKENIZER = ("vocab.json", "merges.txt")
_SMALL_FILES = (
    *(*_SETTINGS, *_OPTIONAL, *INDEXES),
    *("tokenizer.json", *_OLD_TOKENIZER, "added_tokens.json"),
)


def open_repository(
    name: str, repository: str, wish: Wish, check_config: ConfigCheck
) -> Checkpoint:
    snapshot = _snapshot(name, repository, wish)

    def open_files() -> Checkpoint:
        if _is_folder(snapshot, wish):
            opened = open_folder(name, snapshot.listing, check_config)
        else:
            opened = open_gguf(name, snapshot.listing, _weights(snapshot, wish))
        return replace(opened, is_from_the_hub=True)

    def fetch() -> Checkpoint:
        if size := snapshot.missing_bytes(weights):  # none, if a twin of this checkpoint came first
            print(f"Downloading {name} ({format_bytes(size)}) ...", file=sys.stderr)
            snapshot.download(weights)  # the hub's client draws the bars
        return open_files()

    checkpoint, weights = open_files(), _weights(snapshot, wish)
    if missing := snapshot.missing_bytes(weights):
        return replace(checkpoint, missing_bytes=missing, fetch=fetch)
    return checkpoint


def _snapshot(name: str, repository: str, wish: Wish) -> Snapshot:
    """One whose small files are on disk. A complete earlier download spares asking the hub."""
    if (cached := cached_snapshot(repository)) and _is_complete(cached, wish):
        return cached
    if is_offline_mode():
        raise ModelError(
            f"model {name} is not a file, a folder or a complete download, "
            "and HF_HUB_OFFLINE is set; unset it to download the model"
        )
    snapshot = latest_snapshot(repository)
    if _is_folder(snapshot, wish):
        with disable_progress_bars():
            snapshot.download(file for file in _SMALL_FILES if file in snapshot.sizes)
    return snapshot


def _is_complete(snapshot: Snapshot, wish: Wish) -> bool:
    try:
        needed = _weights(snapshot, wish)
    except ModelError:
        return False
    if _is_folder(snapshot, wish):
        tokenizer = ("tokenizer.json",) if "tokenizer.json" in snapshot.sizes else _OLD_TOKENIZER
        small = (*_SETTINGS, *tokenizer, *(_OPTIONAL if snapshot.is_listed else ()))
        unknown = not snapshot.is_listed and not is_offline_mode()
        needed += [file for file in small if unknown or file in snapshot.sizes]
    return not snapshot.missing(needed)


def _weights(snapshot: Snapshot, wish: Wish) -> list[str]:
    if _is_folder(snapshot, wish):
        return folder_weights(snapshot.listing)
    return gguf_weights(snapshot.listing, wish, _DEFAULT_TAG)


def _is_folder(snapshot: Snapshot, wish: Wish) -> bool:
    return not wish.tag and is_folder_model(snapshot.listing)
