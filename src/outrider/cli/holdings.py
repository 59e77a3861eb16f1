"""Joins each model's download to what the disk cache holds for it."""

import contextlib
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from outrider.api.errors import ConfigError, ModelError
from outrider.api.hub_names import model_name
from outrider.cli.cached_files import CachedFile
from outrider.loading.on_disk import stored_by_ollama, stored_model
from outrider.weights.hub.downloads import Download, downloads, size_of
from outrider.weights.listing import comma_list
from outrider.weights.ollama.store import OllamaModel, model_named, ollama_models


class Holding(NamedTuple):
    """Describes a model that takes room on disk.

    Attributes:
        size: That of its download, or None if it was never one.
        places: The real paths from which its `cached` files were made.
        origin: Its download, or Ollama's. With neither, the model is the user's own file.
    """

    name: str
    size: int | None
    note: str
    places: Collection[str]
    origin: Download | OllamaModel | None = None
    cached: Sequence[CachedFile] = ()

    @property
    def packed(self) -> list[CachedFile]:
        return [file for file in self.cached if file.path.parent.name == "weights"]


def holdings(files: Sequence[CachedFile]) -> list[Holding]:
    found = [*map(_of_the_hub, downloads()), *map(_of_ollama, ollama_models())]
    placed = {place for each in found for place in each.places}
    others = {f.source.path: f for f in files if f.source and f.source.path not in placed}
    for place, file in others.items():
        assert file.source
        note = "its files are gone" if file.is_useless else "your own files"
        found.append(Holding(file.source.name, None, note, {place}))
    return [
        each._replace(cached=[f for f in files if f.source and f.source.path in each.places])
        for each in sorted(found, key=lambda each: (each.size is None, each.name.lower()))
    ]


def holding_named(given: str, held: Sequence[Holding]) -> Holding | None:
    """Find a model as loading would. A path stands only for the files that were made from it."""
    name = model_name(given)
    place = os.path.realpath(os.path.expanduser(name))  # noqa: PTH111 (Path's own may raise)
    at_the_place = next((each for each in held if _lies_at(each, place)), None)
    if os.path.exists(place):  # noqa: PTH110
        return at_the_place and at_the_place._replace(size=None, origin=None)
    repository, _, tag = name.lower().partition(":")
    of_the_hub = [
        each
        for each in held
        if isinstance(each.origin, Download) and each.origin.repository.lower() == repository
    ]
    # As given first: Ollama's hf.co/owner/name:TAG may be listed beside our owner/name:TAG.
    exact = [each for n in (given, name) for each in held if each.name.lower() == n.lower()]
    by_file = [each for each in of_the_hub if not tag or _has_file(each, tag)]
    theirs = model_named(name)
    of_ollama = [each for each in held if theirs and each.origin == theirs]
    if not exact and len(by_file) > 1:
        choices = comma_list(each.name for each in by_file)
        raise ConfigError(f"{given} stands for several downloads; name any of {choices}")
    return next(iter([*exact, *by_file, *of_ollama]), at_the_place)


def _lies_at(holding: Holding, place: str) -> bool:
    """Match a folder to the GGUF file in it too, since that folder's name opens the file."""
    is_own = holding.origin is None
    return any(place == at or (is_own and _is_only_gguf_in(at, place)) for at in holding.places)


def _is_only_gguf_in(file: str, folder: str) -> bool:
    return str(Path(file).parent) == folder and [*Path(folder).glob("*.gguf")] == [Path(file)]


def _has_file(holding: Holding, name: str) -> bool:
    assert isinstance(holding.origin, Download)
    return any(str(file).lower().endswith(f"/{name}") for file in holding.origin.files)


def _of_the_hub(download: Download) -> Holding:
    if any(file.name == "adapter_config.json" for file in download.files):
        note = "a LoRA adapter"
    elif not download.path:
        note = "incomplete"
    else:
        note = "" if stored_model(download.name, download.path) else "not a model to serve alone"
    return Holding(download.name, size_of(download.files), note, download.places, download)


def _of_ollama(model: OllamaModel) -> Holding:
    with contextlib.suppress(ModelError):
        if stored := stored_by_ollama(model):
            places = {str(blob.resolve()) for blob in model.blobs("model")}
            return Holding(model.name, stored.size, "Ollama's", places, model)
    return Holding(model.name, 0, "Ollama's, and damaged", (), model)
