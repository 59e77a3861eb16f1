"""Opens the adapter that a user names: a PEFT folder, a GGUF file or a hub id."""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.api.errors import ModelError
from outrider.system.progress import format_bytes
from outrider.weights.adapters.gguf_file import open_gguf_adapter
from outrider.weights.adapters.peft import CONFIG_FILE, WEIGHT_FILES, open_peft, weight_file_of
from outrider.weights.adapters.stored import StoredAdapter
from outrider.weights.layout import is_folder_model
from outrider.weights.listing import Listing, comma_list, list_folder

if TYPE_CHECKING:
    from outrider.weights.hub.snapshot import HubSnapshot

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*(?<!\.gguf))(?::(?P<tag>.+))?")
# An adapter that is served as the model brings its own tokenizer and chat template, if it has any.
_SMALL_FILES = (
    *(CONFIG_FILE, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja"),
)


def open_adapter(name: str) -> StoredAdapter:
    """Read an adapter's headers, and leave a hub adapter's weights for its `fetch`."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's own may raise)
        return _open(name, list_folder(path))
    if os.path.isfile(path):  # noqa: PTH113
        if path.name in (CONFIG_FILE, *WEIGHT_FILES):
            return _open(name, list_folder(path.parent))
        return open_gguf_adapter(name, list_folder(path.parent, [path.name]), path.name)
    if hub_id := _HUB_ID.fullmatch(name):
        return _open_repository(name, hub_id["repository"], hub_id["tag"] or "")
    raise ModelError(f"adapter {name!r} not found: give a PEFT folder, a GGUF file or a hub id")


def is_downloaded_adapter(name: str) -> bool:
    """Say whether a hub id names a PEFT adapter that is all on disk, without asking the hub."""
    hub_id = None if os.path.exists(name) else _HUB_ID.fullmatch(name)  # noqa: PTH110
    snapshot = hub_id and not hub_id["tag"] and _complete_snapshot(name, "")
    if not snapshot:
        return False
    return CONFIG_FILE in snapshot.listing.names and not is_folder_model(snapshot.listing)


def _open(name: str, listing: Listing, tag: str = "") -> StoredAdapter:
    if CONFIG_FILE in listing.names and not tag:
        return open_peft(name, listing)
    if len(files := _gguf_files(listing, tag)) == 1:
        return open_gguf_adapter(name, listing, files[0])
    if files:
        raise ModelError(
            f"{name} has several GGUF files ({comma_list(files)}); name one, "
            "or on the hub a part of its name, as in owner/name:f16"
        )
    wanted = f"no GGUF file with {tag!r} in its name" if tag else f"no {CONFIG_FILE} or GGUF file"
    raise ModelError(f"{name} is not a LoRA adapter: it has {wanted}")


def _gguf_files(listing: Listing, tag: str) -> list[str]:
    return [f for f in listing.names if f.lower().endswith(".gguf") and tag.lower() in f.lower()]


def _files(listing: Listing, tag: str) -> tuple[list[str], list[str]]:
    """Return the small files that a repository's adapter needs, and the file of its weights."""
    if tag or CONFIG_FILE not in listing.names:
        return [], _gguf_files(listing, tag)
    small = [file for file in _SMALL_FILES if file in listing.names]
    return small, [*filter(None, [weight_file_of(listing)])]


def _complete_snapshot(repository: str, tag: str) -> "HubSnapshot | None":
    from outrider.weights.hub.snapshot import known_snapshots  # slow to import

    for snapshot in known_snapshots(repository):
        small, weights = _files(snapshot.listing, tag)
        if weights and not snapshot.missing(small + weights):
            return snapshot
    return None


def _open_repository(name: str, repository: str, tag: str) -> StoredAdapter:
    from outrider.weights.hub.snapshot import latest_snapshot  # slow to import

    snapshot = _complete_snapshot(repository, tag) or latest_snapshot(repository)
    small, weights = _files(snapshot.listing, tag)
    snapshot.download(small)
    adapter = _open(name, snapshot.listing, tag)

    def fetch() -> StoredAdapter:
        size = format_bytes(snapshot.missing_bytes(weights))
        print(f"Downloading {name} ({size}) ...", file=sys.stderr)
        snapshot.download(weights)
        snapshot.keep(weights[0])
        return _open(name, snapshot.listing, tag)

    return replace(adapter, fetch=fetch) if snapshot.missing(weights) else adapter
