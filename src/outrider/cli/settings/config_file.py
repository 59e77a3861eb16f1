"""Reads settings from a YAML or JSON file, and from the JSON objects that some flags hold."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import yaml

from outrider.api.errors import ConfigError
from outrider.cli.settings.flag import Flag, FlagTable, Given, problem
from outrider.cli.settings.kinds import Raw, as_raw, parse_json, shown, with_repeats
from outrider.cli.settings.own import FLAGS
from outrider.system.files import read_text

_MAX_BYTES = 256 << 10
_MOST_KEYS = 50
# Editors and web pages put tabs and no-break spaces where YAML needs plain spaces.
_FALSE_SPACE = re.compile(r"^[ \t\xa0]+|:[\t\xa0]+", re.MULTILINE)
_UNSET = ("", "~", "null", "Null", "NULL")


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, where other loaders would make `off` a False."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return with_repeats((str(key), value) for key, value in self.construct_pairs(node, deep))

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        if self.check_event(yaml.AliasEvent):  # Aliases can make a small file expand without end.
            raise ConfigError("has a YAML alias; quote any value that begins with *")
        return super().compose_node(parent, index)


def read_config_file(name: str, table: FlagTable) -> list[Given]:
    content = _parsed(read_text(name, ConfigError, _MAX_BYTES), name)
    if not isinstance(content, dict):
        raise ConfigError(f"{name} must hold lines like `port: 8000`, or a JSON object")
    givens = read_keys(content, "--", name, table)
    if any(given.flag is FLAGS["config"] for given in givens):
        raise ConfigError(f"{name} cannot name another config file")
    return givens


def read_keys(
    content: Mapping[str, Any], prefix: str, origin: str, table: FlagTable
) -> list[Given]:
    """Read each key as the flag `prefix` + key. A repeated key must add up or agree."""
    givens, firsts = list[Given](), dict[Flag, Given]()
    for key, value in content.items():
        spelling = prefix + key.strip().lstrip("-").lower()
        raw: Raw = as_raw(value)
        entries = (raw or [""]) if isinstance(raw, list) else [raw]
        if not (spelled := table.find(spelling)):
            # A key that lacks the space after its colon has its value in it.
            name, hint = shown(key.partition(":")[0]), table.hint(spelling, prefix)
            givens.append(problem(f"{origin}: unknown key {name!r}{hint}"))
            if len(givens) > _MOST_KEYS:  # Each hint takes milliseconds.
                break
        elif spelled.flag is FLAGS["api-key"] and any(as_raw(each) in _UNSET for each in entries):
            givens.append(problem(f"{key} in {origin} is empty; give a key, or remove the line"))
        elif raw not in _UNSET:
            givens.append(given := spelled.given(raw, f"{key} in {origin}"))
            first = firsts.setdefault(given.flag, given)
            if first.value != given.value and not given.flag.kind.adds_up:
                givens.append(problem(f"{origin} sets {key} twice; merge the two, or remove one"))
    return givens


def _parsed(text: str, name: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return parse_json(text)  # YAML is not quite a superset of JSON.
    text = _FALSE_SPACE.sub(lambda found: found[0].expandtabs(2).replace("\xa0", " "), text)
    try:
        documents = [each for each in yaml.load_all(text, _TextLoader) if each]
    except ConfigError as error:
        raise ConfigError(f"{name} {error}") from None
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply") from None
    except yaml.YAMLError as error:
        # Its own message quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" on line {mark.line + 1}: {problem}" if mark else ": it holds a control character"
        raise ConfigError(f"{name} is neither YAML nor JSON{where}") from None
    if len(documents) > 1:
        raise ConfigError(f"{name} holds {len(documents)} YAML documents, and must hold one")
    return documents[0] if documents else {}
