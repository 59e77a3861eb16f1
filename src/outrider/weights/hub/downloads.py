"""Lists the models in the hub's cache, and deletes them, without asking the hub."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import DeleteCacheStrategy

from outrider.api.errors import ModelError
from outrider.weights.gguf.choice import WantedModel, first_part, gguf_models, shortest_tag
from outrider.weights.hub.repository import is_complete, weights_of
from outrider.weights.hub.snapshot import (
    HubSnapshot,
    cache_of,
    cached_repositories,
    detached_snapshots,
    known_snapshots,
)
from outrider.weights.layout import is_folder_model

_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".onnx",
    ".h5",
    ".msgpack",
    ".incomplete",
)
# All that the hub's client keeps in a repository's folder, apart from hidden files.
_CLIENTS_FOLDERS = ("blobs", "refs", "snapshots", "trees")


class Download(NamedTuple):
    """Describes one GGUF model of a repository, or else all its other files.

    Attributes:
        path: The GGUF file or the folder to open, or None if no revision has a whole model.
        files: Its files in all revisions, which are mostly links to blobs.
    """

    name: str
    repository: str
    path: Path | None
    files: Sequence[Path]

    @property
    def places(self) -> set[str]:
        """Return each `CacheOrigin.path` that a copy of it may have."""
        if self.name != self.repository:
            return {str(file.resolve()) for file in self.files}
        return {str(each.resolve()) for each in cache_of(self.repository).glob("snapshots/*")}


def downloads() -> Iterator[Download]:
    for repository in cached_repositories():
        with contextlib.suppress(ModelError, OSError):  # One bad folder must not hide the others.
            yield from _downloads_of(repository)


def deletion_of(chosen: Collection[Download]) -> DeleteCacheStrategy:
    """Plan to delete these. Blobs that other files need, and files that a user added, stay."""
    files, blobs, repositories = set[Path](), set[Path](), set[Path]()
    for repository in {each.repository for each in chosen}:
        cache, names = cache_of(repository), {each.name for each in chosen}
        stored = _files_of(repository)
        blob_of = {file: _blob_of(file) for file in stored if file.is_symlink()}
        # Where the hub's client links to blobs, any other file is somebody's own.
        own = {f for f in stored if blob_of and blob_of.get(f, f).parent != cache / "blobs"}
        staying = [each for each in _downloads_of(repository) if each.name not in names]
        going = {file for each in chosen for file in each.files if file in stored}
        files |= (going if staying else stored) - own
        needed = {blob for file, blob in blob_of.items() if file not in files}
        candidates: Iterable[Path | None] = (
            (blob_of.get(file) for file in going - own) if staying else cache.glob("blobs/*")
        )
        if repository in names:  # It stands for the unfinished files too.
            candidates = chain(candidates, cache.glob("blobs/*.incomplete"))
        blobs |= {blob for blob in candidates if blob and blob not in needed}
        beside = [p for p in cache.iterdir() if p.name not in _CLIENTS_FOLDERS and p.name[0] != "."]
        if not (staying or own or beside):
            repositories.add(cache)
    return DeleteCacheStrategy(
        expected_freed_size=size_of([*blobs, *(f for f in files if not f.is_symlink())]),
        files=frozenset(files),
        blobs=frozenset(blob for blob in blobs if blob.parents[1] not in repositories),
        repos=frozenset(repositories),
        refs=frozenset(),
        snapshots=frozenset(),
        cache_dir=cache_of("any").parent,
    )


def size_of(files: Collection[Path]) -> int:
    return sum(file.stat().st_size for file in {f.resolve() for f in files} if file.exists())


def _downloads_of(repository: str) -> list[Download]:
    snapshots = [*known_snapshots(repository), *detached_snapshots(repository)]
    cache, found, others = cache_of(repository), dict[str, list[Path]](), list[Path]()
    for file in sorted(_files_of(repository)):
        name = "/".join(file.relative_to(cache).parts[2:])
        (found.setdefault(first_part(name), []) if gguf_models([name]) else others).append(file)
    models = gguf_models({*found, *(name for each in snapshots for name in each.sizes)})
    listed = [
        Download(f"{repository}:{tag}", repository, _whole(snapshots, WantedModel(model)), files)
        for model, files in found.items()
        if (tag := shortest_tag(model, models))
    ]
    others += cache.glob("blobs/*.incomplete")
    if not listed or any(file.suffix in _WEIGHT_SUFFIXES for file in others):
        folders = [each for each in snapshots if is_folder_model(each.listing)]
        listed.insert(0, Download(repository, repository, _whole(folders, WantedModel()), others))
    return listed


def _whole(snapshots: Sequence[HubSnapshot], wanted: WantedModel) -> Path | None:
    for snapshot in snapshots:
        if is_complete(snapshot, wanted, strict=True):
            folder = snapshot.listing.folder
            return folder / weights_of(snapshot, wanted)[0] if wanted.tag else folder
    return None


def _files_of(repository: str) -> set[Path]:
    return {path for path in cache_of(repository).glob("snapshots/*/**/*") if not path.is_dir()}


def _blob_of(link: Path) -> Path:
    """Follow one link only: a blob may link on to a store that all repositories share."""
    return Path(os.path.normpath(link.parent / link.readlink()))
