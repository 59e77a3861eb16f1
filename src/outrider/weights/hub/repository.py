"""A repository as a checkpoint, for which only small files and headers are fetched at first."""

import logging
import sys
from dataclasses import replace
from itertools import product

from huggingface_hub import is_offline_mode
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider.api.errors import ModelError
from outrider.system.progress import format_bytes
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders.model import ConfigCheck, open_folder
from outrider.weights.gguf.choice import Wish, gguf_models
from outrider.weights.gguf.model import open_gguf
from outrider.weights.hub.snapshot import (
    HubSnapshot,
    detached_snapshots,
    known_snapshots,
    latest_snapshot,
)
from outrider.weights.layout import (
    INDEXES,
    folder_weights,
    gguf_weights,
    is_folder_model,
    refuse_adapter,
)
from outrider.weights.listing import in_a_line

logger = logging.getLogger(__name__)

_DEFAULT_TAG = "Q4_K_M"  # as for llama.cpp's -hf
_SETTINGS = ("config.json", "tokenizer_config.json")
_OPTIONAL = (
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_OLD_TOKENIZER = ("vocab.json", "merges.txt")
_SMALL_FILES = (*_SETTINGS, *_OPTIONAL, *INDEXES, "tokenizer.json", *_OLD_TOKENIZER)


def open_repository(
    name: str, repository: str, wish: Wish, check_config: ConfigCheck
) -> Checkpoint:
    snapshot = _snapshot(name, repository, wish)
    if not wish.tag:
        refuse_adapter(snapshot.listing)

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
        snapshot.keep(weights[0])
        return open_files()

    checkpoint, weights = open_files(), _weights(snapshot, wish)
    if missing := snapshot.missing_bytes(weights):
        return replace(checkpoint, missing_bytes=missing, fetch=fetch)
    snapshot.keep(weights[0])
    return checkpoint


def _snapshot(name: str, repository: str, wish: Wish) -> HubSnapshot:
    """Return one whose small files are on disk. A complete download spares asking the hub."""
    known = known_snapshots(repository)
    if cached := next((each for each in known if _is_complete(each, wish, strict=True)), None):
        return cached
    try:
        if is_offline_mode():
            raise ModelError(
                f"model {name} is not a file, a folder or a complete download{_held(known)}, "
                "and HF_HUB_OFFLINE is set; unset it to download the model"
            )
        snapshot = latest_snapshot(repository)
    except ModelError:
        # Without the hub, what another program has downloaded is the best that there is.
        for strict, cached in product((True, False), [*known, *detached_snapshots(repository)]):
            if _is_complete(cached, wish, strict):
                if cached not in known:
                    logger.warning("Using %s as of the commit %s", name, cached.revision)
                return replace(cached, is_main=cached in known and strict)
        raise
    if _is_folder(snapshot, wish):
        with disable_progress_bars():
            snapshot.download(file for file in _SMALL_FILES if file in snapshot.sizes)
    return snapshot


def _held(snapshots: list[HubSnapshot]) -> str:
    models = {m for each in snapshots for m in gguf_models(each.sizes) if not each.missing([m])}
    return f" (only {in_a_line(models)} was downloaded)" if models else ""


def _is_complete(snapshot: HubSnapshot, wish: Wish, strict: bool) -> bool:
    """If `strict`, files on disk are not taken for all that the repository has."""
    may_have_more = strict and not snapshot.is_listed
    if may_have_more and not wish.tag and not _is_folder(snapshot, wish):
        wish = wish._replace(tag=_DEFAULT_TAG)
    try:
        needed = _weights(snapshot, wish)
    except ModelError:
        return False
    if _is_folder(snapshot, wish):
        tokenizer = ("tokenizer.json",) if "tokenizer.json" in snapshot.sizes else _OLD_TOKENIZER
        needed += [file for file in _OPTIONAL if file in snapshot.sizes]
        needed += [f for f in (*_SETTINGS, *tokenizer) if may_have_more or f in snapshot.sizes]
    return not snapshot.missing(needed)


def _weights(snapshot: HubSnapshot, wish: Wish) -> list[str]:
    if _is_folder(snapshot, wish):
        return folder_weights(snapshot.listing)
    return gguf_weights(snapshot.listing, wish, _DEFAULT_TAG)


def _is_folder(snapshot: HubSnapshot, wish: Wish) -> bool:
    return not wish.tag and is_folder_model(snapshot.listing)
