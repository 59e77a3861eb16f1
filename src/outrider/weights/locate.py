"""Opens the model that a user names: a GGUF file, a folder, a hub id or one of Ollama's."""

import os
import re
from pathlib import Path

from outrider.api.errors import ModelError
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.folders.model import ConfigCheck, open_folder
from outrider.weights.gguf.choice import WantedModel, parts_of
from outrider.weights.gguf.model import open_gguf
from outrider.weights.layout import gguf_weights, is_folder_model, refuse_adapter
from outrider.weights.listing import list_folder, local_file
from outrider.weights.ollama.store import closed_stores, model_at, model_named
from outrider.weights.ollama_checkpoint import open_ollama

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>.+))?")
_HUB_ID_WITHOUT_OWNER = re.compile(r"\w[\w.-]*(:[\w.-]+)?")
_SNAPSHOT = re.compile(r".*/models--([^/]+)--([^/]+)/snapshots/[0-9a-f]{40}")
_FOLDER_FILES = (".safetensors", ".bin", ".json")


def open_checkpoint(name: str, check_config: ConfigCheck, drafting: bool = False) -> Checkpoint:
    """Read a model's headers, and leave a hub model's weights for `download`.

    `check_config` sees a `config.json` first, and can refuse the model before its tensors are read.
    """
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    try:
        is_file = path.is_file()
    except OSError as error:
        raise ModelError(f"cannot open the model {name!r}: {error.strerror}") from None
    if is_file:
        return open_ollama(manifest) if (manifest := model_at(path)) else _open_file(name, path)
    if name and path.is_dir():
        refuse_adapter(listing := list_folder(path))
        if is_folder_model(listing):
            if snapshot := _SNAPSHOT.fullmatch(name):  # Its folder's name is only a commit.
                return open_folder("/".join(snapshot.groups()), listing, check_config)
            return open_folder(name, listing, check_config, is_editable=True)
        return open_gguf(name, listing, gguf_weights(listing, WantedModel(drafting=drafting)))
    if (of_ollama := model_named(name)) and not _is_downloaded(name, drafting):
        return open_ollama(of_ollama)
    return _open_hub_id(name, check_config, drafting)


def is_on_disk(name: str) -> bool:
    """Say whether a folder or a hub id can be opened as a draft without asking the hub."""
    if os.path.exists(name) or not _HUB_ID.fullmatch(name):  # noqa: PTH110 (Path's own may raise)
        return True
    return _is_downloaded(name, drafting=True)


def download(checkpoint: Checkpoint) -> Checkpoint:
    """Return the same model with all its files on disk."""
    return checkpoint.fetch() if checkpoint.fetch else checkpoint


def _is_downloaded(name: str, drafting: bool) -> bool:
    if not (hub_id := _HUB_ID.fullmatch(name)):
        return False
    from outrider.weights.hub.repository import complete_snapshot  # slow to import

    try:
        return bool(complete_snapshot(hub_id["repository"], WantedModel(hub_id["tag"], drafting)))
    except ModelError:
        return False


def _open_file(name: str, path: Path) -> Checkpoint:
    if path.suffix.lower() in _FOLDER_FILES and not _is_gguf(path):
        raise ModelError(
            f"{name} is only one of a model's files; give its folder, {path.absolute().parent}, "
            "which must also hold config.json and the tokenizer"
        )
    listing = list_folder(path.parent, {part.name for part in path.parent.glob("*-of-*.gguf")})
    return open_gguf(name, listing, parts_of(listing, path.name))


def _is_gguf(path: Path) -> bool:
    with local_file(path).header_stream() as stream:
        return stream.read(4) == b"GGUF"


def _open_hub_id(name: str, check_config: ConfigCheck, drafting: bool) -> Checkpoint:
    advice = "give a GGUF file, a folder, or a hub id like owner/name or owner/name:Q4_K_M"
    if not name.partition(":")[0].lower().endswith((".gguf", *_FOLDER_FILES)):
        if hub_id := _HUB_ID.fullmatch(name):
            from outrider.weights.hub.repository import open_repository  # slow to import

            wanted = WantedModel(hub_id["tag"], drafting)
            return open_repository(name, hub_id["repository"], wanted, check_config)
        if _HUB_ID_WITHOUT_OWNER.fullmatch(name):
            of_ollama = "Ollama has downloaded none of that name: see `outrider list`"
            if closed := closed_stores():
                of_ollama = f"this user may not read Ollama's {closed[0]}: join the group ollama"
            advice = f"a hub id includes its owner, as in openai-community/gpt2, and {of_ollama}"
    raise ModelError(f"model {name!r} not found: {advice}")
