"""From what a user typed to a checkpoint."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from outrider.core.errors import ModelError
from outrider.core.files import read_model_json
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.gguf_file import open_gguf
from outrider.weights.safetensors_folder import open_folder

_REPOSITORY_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_checkpoint(
    name: str, check_config: Callable[[str, Mapping[str, Any]], object]
) -> Checkpoint:
    """Open a GGUF file, a folder or a hub id. `check_config` runs before any large download."""

    def checked_config(folder: Path) -> dict[str, Any]:
        if not (folder / "config.json").is_file():
            hint = "; to run a GGUF model, give the path of its file"
            raise ModelError(f"{name} has no config.json{hint}")
        config = read_model_json(folder / "config.json")
        check_config(name, config)
        return config

    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's own raises for an unknown user)
    try:
        is_file = path.is_file()
    except OSError as error:
        raise ModelError(f"cannot open the model {name!r}: {error.strerror}") from None
    if is_file:
        return open_gguf(name, path)
    if not name or not path.is_dir():
        if not _REPOSITORY_ID.fullmatch(name) or name.lower().endswith(".gguf"):
            raise ModelError(
                f"model {name!r} not found: give a GGUF file, a folder, or a hub id like owner/name"
            )
        from outrider.weights.hub import fetch  # slow to import, and local models do without it

        path = fetch(name, checked_config)
    return open_folder(name, path, checked_config(path))
