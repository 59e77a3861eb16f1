"""Reads settings from the environment."""

import re
from collections.abc import Iterator, Mapping

from outrider.api.errors import ConfigError
from outrider.cli.settings.flag import FlagTable, Given
from outrider.cli.settings.own import FLAGS, VARIABLE_PREFIX
from outrider.server.settings import KEY_VARIABLE

_WATCHED = (VARIABLE_PREFIX, "LLAMA_ARG_", "VLLM_ADAPTIVE_K_", "VLLM_DRAFT_TRUNC_")
_READ_ELSEWHERE = ("OUTRIDER_CACHE", "OUTRIDER_HEADS", "OUTRIDER_AUTO_GPU")
_KEY_NAME = re.compile(r"API_?(KEY|TOKEN)|^OUTRIDER_(KEYS?|TOKEN)(_FILE)?$")
_PEERS_KEY_NAME = re.compile(r"(VLLM|LLAMA)_API_?KEY")
# Kubernetes gives every pod these for each Service, such as one that is called `outrider`.
_SERVICE_LINK_NAME = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")
_SERVICE_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")


def read_variables(environment: Mapping[str, str], table: FlagTable) -> list[Given]:
    """Read the variables that the table knows. Ours come last, so that they win."""
    found = sorted(
        _set_variables(environment), key=lambda pair: pair[0].startswith(VARIABLE_PREFIX)
    )
    return [
        spelled.given(text, f"${name}")
        for name, text in found
        if (spelled := table.find(f"${name}"))
    ]


def check_variables(environment: Mapping[str, str], table: FlagTable, has_key: bool) -> list[str]:
    """Return warnings about unknown variables, but refuse a misnamed key if there is no other."""
    warnings = [
        f"${name} is empty, and so sets no key"
        for name, text in environment.items()
        if not text.strip() and name.endswith("_API_KEY") and table.find(f"${name}")
    ]
    for name, _ in _set_variables(environment):
        is_known = name in _READ_ELSEWHERE or table.find(f"${name}")
        if is_known or not (name.startswith(_WATCHED) or _PEERS_KEY_NAME.match(name)):
            continue
        if _KEY_NAME.search(name) and not has_key:
            raise ConfigError(
                f"${name} is not known, so the server would ask for no key; "
                f"set {KEY_VARIABLE} or give --api-key-file"
            )
        warnings.append(f"${name} is not known, and has no effect{table.hint(f'${name}', '$')}")
    return warnings


def _set_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, text in sorted(environment.items()):
        is_a_link = _SERVICE_LINK_NAME.search(name) or (
            name.endswith("_PORT") and _SERVICE_LINK_VALUE.match(text)
        )
        # An empty key stays, to be refused: it must never mean that no key is needed.
        if not is_a_link and (text.strip() or f"${name}" in FLAGS["api-key"].spellings):
            yield name, text.strip()
