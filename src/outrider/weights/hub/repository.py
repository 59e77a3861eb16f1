"""Opens a hub repository as a checkpoint, fetching only small files and headers at first."""

import logging
import re
import sys
from dataclasses import replace
from itertools import product

from huggingface_hub import is_offline_mode

# Public, but exported lazily, which hides it from mypy.
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from outrider.api.errors import ModelError
from outrider.system.progress import format_bytes
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders.model import ConfigCheck, open_folder
from outrider.weights.folders.quantization_config import QUANTIZATION_FILES
from outrider.weights.gguf.choice import WantedModel, gguf_models
from outrider.weights.gguf.model import open_gguf
from outrider.weights.hub.snapshot import (
    HubSnapshot,
    detached_snapshots,
    known_snapshots,
    latest_snapshot,
)
from outrider.weights.layout import (
    INDEXES,
    WHOLE_FILES,
    folder_weights,
    gguf_weights,
    is_folder_model,
    refuse_adapter,
)
from outrider.weights.listing import comma_list

logger = logging.getLogger(__name__)

_DEFAULT_TAG = "Q4_K_M"  # as for llama.cpp's -hf
_SETTINGS = ("config.json", "tokenizer_config.json")
_OPTIONAL = (
    *QUANTIZATION_FILES,
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
# sentence-transformers keeps each module after the model itself in a folder, such as 1_Pooling.
_MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_TOKENIZERS = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
    ("tiktoken.model",),
)


def open_repository(
    name: str, repository: str, wanted: WantedModel, check_config: ConfigCheck
) -> Checkpoint:
    snapshot = _snapshot(name, repository, wanted)
    if not wanted.tag:
        refuse_adapter(snapshot.listing)

    def open_files() -> Checkpoint:
        if _is_folder(snapshot, wanted):
            opened = open_folder(name, snapshot.listing, check_config)
        else:
            opened = open_gguf(name, snapshot.listing, weights_of(snapshot, wanted))
        return replace(opened, is_from_the_hub=True)

    def fetch() -> Checkpoint:
        if size := snapshot.missing_bytes(weights):  # The draft may share the files, and have them.
            print(f"Downloading {name} ({format_bytes(size)}) ...", file=sys.stderr)
            snapshot.download(weights)  # the hub's client draws the bars
        snapshot.keep(weights[0])
        return open_files()

    checkpoint, weights = open_files(), weights_of(snapshot, wanted)
    if missing := snapshot.missing_bytes(weights):
        return replace(checkpoint, missing_bytes=missing, fetch=fetch)
    snapshot.keep(weights[0])
    return checkpoint


def complete_snapshot(repository: str, wanted: WantedModel) -> HubSnapshot | None:
    """Return a snapshot that has all of the model on disk, if there is one."""
    known = known_snapshots(repository)
    return next((each for each in known if is_complete(each, wanted, strict=True)), None)


def _snapshot(name: str, repository: str, wanted: WantedModel) -> HubSnapshot:
    """Return a snapshot whose small files are on disk. With a complete download, ask no hub."""
    if cached := complete_snapshot(repository, wanted):
        return cached
    known = known_snapshots(repository)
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
            if is_complete(cached, wanted, strict):
                if cached not in known:
                    logger.warning("Using %s as of the commit %s", name, cached.revision)
                return replace(cached, is_main=cached in known and strict)
        raise
    if _is_folder(snapshot, wanted):
        with disable_progress_bars():
            small = (*_SETTINGS, *INDEXES, *_tokenizer(snapshot), *_optional_files(snapshot))
            snapshot.download(file for file in small if file in snapshot.sizes)
    return snapshot


def _tokenizer(snapshot: HubSnapshot) -> tuple[str, ...]:
    return next((files for files in _TOKENIZERS if files[0] in snapshot.sizes), _TOKENIZERS[0])


def _optional_files(snapshot: HubSnapshot) -> list[str]:
    names, (preferred, other) = snapshot.sizes, WHOLE_FILES
    of_modules = [name for name in names if _MODULE_FILE.fullmatch(name)]
    twins = {name.replace(preferred, other) for name in of_modules if name.endswith(preferred)}
    return [name for name in (*_OPTIONAL, *of_modules) if name in names and name not in twins]


def _held(snapshots: list[HubSnapshot]) -> str:
    models = {m for each in snapshots for m in gguf_models(each.sizes) if not each.missing([m])}
    return f" (only {comma_list(models)} was downloaded)" if models else ""


def is_complete(snapshot: HubSnapshot, wanted: WantedModel, strict: bool) -> bool:
    """Check that the model's files are on disk. If `strict`, assume that the hub may have more."""
    may_have_more = strict and not snapshot.is_listed
    if may_have_more and not wanted.tag and not _is_folder(snapshot, wanted):
        wanted = wanted._replace(tag=_DEFAULT_TAG)
    try:
        needed = weights_of(snapshot, wanted)
    except ModelError:
        return False
    if _is_folder(snapshot, wanted):
        expected = (*_SETTINGS, *_tokenizer(snapshot))
        needed += _optional_files(snapshot)
        needed += [file for file in expected if may_have_more or file in snapshot.sizes]
    return not snapshot.missing(needed)


def weights_of(snapshot: HubSnapshot, wanted: WantedModel) -> list[str]:
    if _is_folder(snapshot, wanted):
        return folder_weights(snapshot.listing)
    return gguf_weights(snapshot.listing, wanted, _DEFAULT_TAG)


def _is_folder(snapshot: HubSnapshot, wanted: WantedModel) -> bool:
    return not wanted.tag and is_folder_model(snapshot.listing)
