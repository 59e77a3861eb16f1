"""Reads the addresses of Hugging Face's pages and files as the hub ids that they stand for."""

import os
import re
from urllib.parse import parse_qs, unquote

from outrider.api.errors import ConfigError

_HOST = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://"
_ADDRESS = re.compile(
    rf"""(?i:{_HOST}) (?!datasets/|spaces/) (?P<id> \w[\w.-]*/(?!tree/|blob/|resolve/)\w[\w.-]* )
    (?: :(?P<tag>[^?\#]+) )?
    (?: /(?P<page>tree|blob|resolve|raw|commit)/(?P<revision>[^/?\#]+) )?
    (?: /(?P<path>[^?\#]*) )? (?: \?(?P<query>[^\#]*) )? (?:\#.*)?""",
    re.VERBOSE,
)


def without_hub_address(name: str) -> str:
    """Return `owner/name`, and `:TAG` for a GGUF file or its folder. Other names stay as given."""
    if not (address := _ADDRESS.fullmatch(name)):
        return name
    [shown, *_] = parse_qs(address["query"] or "").get("show_file_info", [""])
    path = shown or unquote(address["path"] or "").rstrip("/")
    if not path.lower().endswith(".gguf") and address["page"] != "tree":
        path = path.rpartition("/")[0] if address["page"] else ""
    return ":".join(filter(None, (address["id"], address["tag"] or path)))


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
