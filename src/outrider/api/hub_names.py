"""Reads the addresses of Hugging Face's pages and files as the hub ids that they stand for."""

import os
import re
from urllib.parse import unquote

from outrider.api.errors import ConfigError

_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://"
_ADDRESS = re.compile(
    rf"""(?i:{_HOST}) (?P<id>\w[\w.-]*/\w[\w.-]*(?::[^?\#]+)?)
    (?: /(?:tree|blob|resolve)/(?P<revision>[^/?\#]+) )? (?: /(?P<path>[^?\#]*) )? (?:[?\#].*)?""",
    re.VERBOSE,
)


def without_hub_address(name: str) -> str:
    """Return `owner/name`, with `:FILE` for a GGUF file. Any other name is returned as it is."""
    if not (address := _ADDRESS.fullmatch(name)):
        return name
    path = unquote(address["path"] or "")
    return f"{address['id']}:{path}" if path.lower().endswith(".gguf") else address["id"]


def model_name(given: str) -> str:
    """Return the name under which a model is loaded. A file or folder of that name comes first."""
    if os.path.exists(given) or not (address := _ADDRESS.fullmatch(given)):  # noqa: PTH110
        return given
    if address["revision"] not in (None, "main"):
        raise ConfigError(
            f"{given} names a revision, and only main is downloaded; get it with "
            f"`hf download {address['id']} --revision ...`, and give its folder"
        )
    return without_hub_address(given)
