"""Finds the models that can be served without a download, from file names and a few fields."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from outrider.api.errors import ConfigError, ModelError
from outrider.models.families import FAMILIES
from outrider.models.heads.kinds import kind_in_config
from outrider.models.registry import ENCODERS
from outrider.system.files import read_model_json
from outrider.weights.gguf.choice import gguf_models, is_head, parts_of, shortest_tag
from outrider.weights.gguf.header import read_fields_until
from outrider.weights.hub.downloads import downloads
from outrider.weights.layout import folder_weights, is_folder_model, refuse_adapter
from outrider.weights.listing import list_folder, local_file
from outrider.weights.ollama.store import OllamaModel, ollama_models

# These have layers like a language model's, and belong to models of images.
_OTHER_ARCHITECTURES = ("clip", "t5encoder")


class StoredModel(NamedTuple):
    """Describes a model on disk.

    Attributes:
        name: What requests and commands call it.
        model: The value of `Config.model`. It is an absolute path, so it never leads to the hub.
        digest: 64 hexadecimal digits, which change when its files do.
    """

    name: str
    model: str
    size: int
    modified: float
    digest: str


def models_on_disk(folder: str | None = None) -> list[StoredModel]:
    """List the folder's models, or else those of the Hugging Face cache and of Ollama."""
    if folder is None:
        named = [(each.name, each.path) for each in downloads() if each.path]
    else:
        named = [*_named_in(Path(os.path.expanduser(folder)).absolute())]  # noqa: PTH111
    found = [stored_model(name, path) for name, path in named]
    found += map(stored_by_ollama, ollama_models() if folder is None else ())
    by_name = {each.name: each for each in reversed(found) if each}
    return sorted(by_name.values(), key=lambda each: each.name.lower())


def stored_model(name: str, path: Path) -> StoredModel | None:
    """Describe a GGUF file or a folder, unless it is plainly no whole language model."""
    with contextlib.suppress(ModelError, OSError):
        if files := _folder_files(path) if path.is_dir() else _gguf_files(path):
            statuses = [file.stat() for file in files]
            stamp = repr((files, [(s.st_size, s.st_mtime) for s in statuses]))
            size, modified = sum(s.st_size for s in statuses), max(s.st_mtime for s in statuses)
            return StoredModel(name, str(path), size, modified, _sha256(stamp.encode()))
    return None


def stored_by_ollama(model: OllamaModel) -> StoredModel | None:
    """Describe it as Ollama does. One that cannot run is listed too, so a request can learn why."""
    path = model.manifest
    with contextlib.suppress(ModelError, OSError):
        size, digest = model.size, _sha256(path.read_bytes())
        return StoredModel(model.name, str(path), size, path.stat().st_mtime, digest)
    return None


def _named_in(folder: Path) -> Iterator[tuple[str, Path]]:
    """Name a file without its suffix, and a subfolder's model as the subfolder."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"cannot list --models-dir {folder}: {error.strerror}") from None
    for file in gguf_models(entry.name for entry in entries):
        yield Path(file).stem, folder / file
    for entry in (each for each in entries if not each.name.startswith(".")):
        with contextlib.suppress(ModelError):  # It is no folder.
            if is_folder_model(listing := list_folder(entry)):
                yield entry.name, entry
                continue
            files = [file for file in gguf_models(listing.names) if not is_head(file)]
            for file in files:
                tag = f":{shortest_tag(file, files)}" if len(files) > 1 else ""
                yield entry.name + tag, entry / file


def _folder_files(folder: Path) -> list[Path]:
    refuse_adapter(listing := list_folder(folder))
    config = read_model_json(folder / "config.json")
    family, classes = str(config.get("model_type")), str(config.get("architectures"))
    # An encoder that only fills in masks was never trained to embed or to rank.
    is_pooling = "modules.json" in listing.names or (
        family in ENCODERS and "MaskedLM" not in classes
    )
    if not (family in FAMILIES or "ForCausalLM" in classes or is_pooling):
        return []
    if kind_in_config(folder.name, config):
        return []
    return [folder / name for name in folder_weights(listing)]


def _gguf_files(file: Path) -> list[Path]:
    fields = read_fields_until(local_file(file), ".block_count")
    architecture = str(fields.get("general.architecture"))
    as_config = {"model_type": architecture, "architectures": [architecture]}
    if f"{architecture}.block_count" not in fields or architecture in _OTHER_ARCHITECTURES:
        return []
    if is_head(file.name) or kind_in_config(file.name, as_config):
        return []
    return [file.parent / part for part in parts_of(list_folder(file.parent), file.name)]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
