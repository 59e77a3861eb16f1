"""One revision of a repository: the files that it has, and those of them in the hub's cache."""

import contextlib
import glob
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from outrider.weights.hub.failures import hub_errors, require_room
from outrider.weights.hub.remote_file import remote_file
from outrider.weights.listing import Listing, local_file
from outrider.weights.weight_file import WeightFile

_OWN_REFS = "refs/outrider"
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubSnapshot:
    repository: str
    revision: str
    sizes: Mapping[str, int]  # Each file's size, by its name.
    is_listed: bool = True  # False if only the files on disk are known, and the hub may have more.
    is_main: bool = True  # False if it may never have been the head of the main branch.

    @property
    def listing(self) -> Listing:
        return Listing(self.repository, self._folder, self.sizes.keys(), self._file)

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self._folder / name).is_file()]

    def missing_bytes(self, names: Iterable[str]) -> int:
        return sum(self.sizes[name] for name in self.missing(names))

    def download(self, names: Iterable[str]) -> None:
        if missing := self.missing(names):
            patterns = [glob.escape(name) for name in missing]
            with hub_errors(self.repository):
                require_room(self.repository, self._folder, self.missing_bytes(missing))
                hub.snapshot_download(
                    self.repository, revision=self.revision, allow_patterns=patterns
                )

    def keep(self, model: str) -> None:
        """Note that this revision holds the whole model, since any look-up may move `main`.

        The note is a ref in the hub's cache, which also keeps `hf cache prune` from deleting it.
        """
        ref = cache_of(self.repository) / _OWN_REFS / model
        with contextlib.suppress(OSError):  # The cache may be read-only.
            if self.is_main and _read_ref(ref) != self.revision:
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(self.revision)

    @property
    def _folder(self) -> Path:
        return cache_of(self.repository) / "snapshots" / self.revision

    def _file(self, name: str) -> WeightFile:
        if self.missing([name]):
            return remote_file(self.repository, self.revision, name, self.sizes[name])
        return local_file(self._folder / name)


def latest_snapshot(repository: str) -> HubSnapshot:
    with hub_errors(repository):
        revision = hub.resolve_revision(repository).resolved
        tree = hub.list_repo_tree(repository, revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
    return HubSnapshot(repository, revision, sizes)


def known_snapshots(repository: str) -> list[HubSnapshot]:
    """Return the main branch as the hub last gave it, and then its earlier states that we kept."""
    with hub_errors(repository):
        cache = cache_of(repository)
        refs = [cache / "refs/main", *_newest_first((cache / _OWN_REFS).rglob("*"))]
        revisions = dict.fromkeys(filter(None, map(_read_ref, refs)))
        return [_cached_snapshot(repository, revision) for revision in revisions]


def detached_snapshots(repository: str) -> list[HubSnapshot]:
    """Return the snapshots that no branch or tag names, which mostly were once `main`."""
    with hub_errors(repository):
        cache = cache_of(repository)
        named = set(map(_read_ref, cache.glob("refs/**/*")))
        revisions = [folder.name for folder in _newest_first(cache.glob("snapshots/*"))]
        detached = (each for each in revisions if each not in named and _COMMIT.fullmatch(each))
        return [_cached_snapshot(repository, revision) for revision in detached]


def cached_repositories() -> list[str]:
    folders = sorted(cache_of("*").parent.glob("models--*"))
    return [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]


def _cached_snapshot(repository: str, revision: str) -> HubSnapshot:
    try:
        tree = hub.get_cached_repo_tree(repository, revision=revision)
        return HubSnapshot(repository, revision, {entry.path: entry.size for entry in tree})
    except errors.CachedRepoTreeNotFoundError:  # A program has fetched files one by one.
        folder = cache_of(repository) / "snapshots" / revision
        files = (path for path in folder.rglob("*") if path.is_file())
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
        return HubSnapshot(repository, revision, sizes, is_listed=False)


def _read_ref(path: Path) -> str | None:
    text = path.read_text(errors="replace").strip() if path.is_file() else ""
    return text if _COMMIT.fullmatch(text) else None


def _newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


def cache_of(repository: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / f"models--{repository.replace('/', '--')}"  # The cache's documented layout.
