"""The files of a folder or of a repository."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from outrider.api.errors import ModelError
from outrider.weights.weight_file import WeightFile

_MOST_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Listing:
    label: str  # What errors call the folder or the repository.
    folder: Path  # Where the files are, or will be once they are downloaded.
    names: Collection[str]  # Paths within the folder, with forward slashes.
    file: Callable[[str], WeightFile]


def list_folder(folder: Path, names: Collection[str] | None = None) -> Listing:
    """List files on disk: those named, or else all that lie directly in the folder."""
    if names is None:
        try:
            names = {path.name for path in folder.iterdir() if path.is_file()}
        except OSError as error:
            raise ModelError(f"cannot list {folder}: {error.strerror}") from None
    return Listing(str(folder), folder, names, lambda name: local_file(folder / name))


def local_file(path: Path) -> WeightFile:
    try:
        return WeightFile(str(path), path.stat().st_size, lambda: path.open("rb"))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def comma_list(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMES_SHOWN
    return ", ".join(ordered[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
