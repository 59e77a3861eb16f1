"""Fetches a repository's config, tokenizer and safetensors from the Hugging Face hub."""

import sys
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import disable_progress_bars

from outrider.core.errors import ModelError, first_line
from outrider.weights.safetensors_folder import INDEX, shard_names, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
]


def fetch(repository: str, check_folder: Callable[[Path], object]) -> Path:
    """The repository's folder. A complete earlier download is used without asking the hub.

    `check_folder` sees the small files first, and can refuse the model before its weights come.
    """
    if folder := _earlier_download(repository):
        return folder
    with disable_progress_bars():
        folder = _download(repository, _SMALL_FILES)
    check_folder(folder)
    shards = shard_names(folder / INDEX) if (folder / INDEX).is_file() else ["model.safetensors"]
    print(f"Downloading {repository} ...", file=sys.stderr)  # the hub's client draws the bars
    return _download(repository, shards, revision=folder.name)


def _earlier_download(repository: str) -> Path | None:
    try:
        config = try_to_load_from_cache(repository, "config.json")
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        weight_files(folder)
    except (ModelError, errors.HFValidationError):
        return None
    has_tokenizer = (folder / "tokenizer.json").is_file()
    return folder if has_tokenizer and (folder / "tokenizer_config.json").is_file() else None


def _download(repository: str, files: list[str], revision: str | None = None) -> Path:
    try:
        return Path(snapshot_download(repository, allow_patterns=files, revision=revision))
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not a file, a folder or a repository on the Hugging Face hub"
    except Exception as error:  # the hub's client raises its transport's errors, of any class
        problem = f"is not a file or a folder, and could not be downloaded: {first_line(error)}"
    raise ModelError(f"model {repository} {problem}")
