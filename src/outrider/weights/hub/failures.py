"""Turns the hub client's errors, and a full disk, into one-line messages."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors

from outrider.api.errors import ModelError, first_line
from outrider.system.progress import format_bytes

_MAKE_ROOM = "free some space, or set HF_HOME to a folder on another disk"


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's client raises its transport's errors, of any class
        raise ModelError(f"model {repository} {_problem(error)}") from None


def require_room(repository: str, folder: Path, needed: int) -> None:
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    if free < needed:
        raise ModelError(
            f"model {repository} needs {format_bytes(needed)} in {constants.HF_HUB_CACHE}, "
            f"where {format_bytes(free)} is free; {_MAKE_ROOM}"
        )


def _problem(error: BaseException) -> str:
    vague = errors.LocalEntryNotFoundError | errors.RevisionResolutionError
    if isinstance(error, vague) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "is gated: accept its terms on the hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "is not a file, a folder or a repository on the Hugging Face hub "
            "(a private one needs HF_TOKEN)"
        )
    # The Xet downloader's errors have no errno, so only their text tells.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return (
            f"could not be downloaded: the disk of {constants.HF_HUB_CACHE} is full; {_MAKE_ROOM}"
        )
    return f"is not a file or a folder, and could not be downloaded: {first_line(error)}"
