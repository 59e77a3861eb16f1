"""One revision of a repository: the files that it has, and those of them in the hub's cache."""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from outrider.weights.hub.failures import explained, require_room
from outrider.weights.hub.remote_file import remote_file
from outrider.weights.listing import Listing, local_file
from outrider.weights.weight_file import WeightFile


@dataclass(frozen=True)
class Snapshot:
    """
    Attributes:
        sizes: Of each file, by its name.
        is_listed: False if only the files on disk are known, and the hub may have more.
    """

    repository: str
    revision: str
    sizes: Mapping[str, int]
    is_listed: bool = True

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
            with explained(self.repository):
                require_room(self.repository, self._folder, self.missing_bytes(missing))
                hub.snapshot_download(
                    self.repository, revision=self.revision, allow_patterns=patterns
                )

    @property
    def _folder(self) -> Path:
        return _folder_of(self.repository, self.revision)

    def _file(self, name: str) -> WeightFile:
        if self.missing([name]):
            return remote_file(self.repository, self.revision, name, self.sizes[name])
        return local_file(self._folder / name)


def latest_snapshot(repository: str) -> Snapshot:
    with explained(repository):
        revision = hub.resolve_revision(repository).resolved
        tree = hub.list_repo_tree(repository, revision=revision, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
    return Snapshot(repository, revision, sizes)


def cached_snapshot(repository: str) -> Snapshot | None:
    """What the hub said when it was last asked. Offline, only what is on disk counts."""
    with explained(repository):
        try:
            revision = hub.resolve_revision(repository, local_files_only=True).resolved
        except errors.RevisionResolutionError:
            return None
        if not hub.is_offline_mode():
            try:
                tree = hub.get_cached_repo_tree(repository, revision=revision)
                return Snapshot(repository, revision, {entry.path: entry.size for entry in tree})
            except errors.CachedRepoTreeNotFoundError:  # a program fetched files one by one
                pass
        folder = _folder_of(repository, revision)
        files = (path for path in folder.rglob("*") if path.is_file())
        sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
        return Snapshot(repository, revision, sizes, is_listed=False)


def _folder_of(repository: str, revision: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=repository, repo_type="model") / "snapshots" / revision
