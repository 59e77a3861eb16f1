"""Reads a file of API keys. Its errors give a line's number, and never its text."""

import re

from outrider.api.errors import ConfigError
from outrider.system.files import read_text

_MAX_BYTES = 1 << 20
_COMMENT = re.compile(r"(^|\s)#.*")
# A key is one word, perhaps in quotes. A comma or semicolon at its end was pasted from a list.
_KEY = re.compile(r"""(["']?)([^\s"']*[^\s"',;])\1""")


def read_key_file(name: str) -> list[str]:
    keys = []
    for number, line in enumerate(read_text(name, ConfigError, _MAX_BYTES).splitlines(), start=1):
        if not (text := _COMMENT.sub("", line).strip()):
            continue
        if not (key := _KEY.fullmatch(text)):
            raise ConfigError(
                f"line {number} of {name} is not one key alone; put ' #' before a comment"
            )
        keys.append(key[2])
    if not keys:
        raise ConfigError(f"{name} holds no key")
    return keys
