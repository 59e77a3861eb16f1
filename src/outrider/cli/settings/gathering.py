"""Brings the sources of settings together, in their order of precedence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from outrider.cli.peers import adaptive, llama_cpp, vllm, vllm_speculation
from outrider.cli.settings import own
from outrider.cli.settings.command_line import is_flag, scan, split_words
from outrider.cli.settings.config_file import read_config_file, read_keys
from outrider.cli.settings.effective import Settings
from outrider.cli.settings.flag import Catalogue, Flag, Given
from outrider.cli.settings.variables import read_variables, unknown_variables
from outrider.core.errors import ConfigError

_PEERS_FLAGS = (*vllm.FLAGS, *vllm_speculation.FLAGS, *adaptive.FLAGS, *llama_cpp.FLAGS)
_MORE_WORDS = "EXTRA_ARGS"

OUR_FLAGS = Catalogue(own.FLAGS.values())
ALL_FLAGS = Catalogue([*own.FLAGS.values(), *_PEERS_FLAGS])
MODEL_FLAGS = Catalogue(own.FLAGS[s.name] for group in own.MODEL_GROUPS.values() for s in group)
_IMAGE_FLAGS = Catalogue([*own.FLAGS.values(), *_PEERS_FLAGS, *adaptive.IMAGE_VARIABLES])


@dataclass(frozen=True)
class Surroundings:
    """Only `in_image` are variables with names as general as SPEC_METHOD taken to be ours."""

    environment: Mapping[str, str]
    in_image: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)


def gather(flags: Sequence[Given], around: Surroundings, with_peers: bool) -> Settings:
    """Flags beat variables, which beat the config file."""
    environment = around.environment
    catalogue = (_IMAGE_FLAGS if around.in_image else ALL_FLAGS) if with_peers else OUR_FLAGS
    more_flags = _more_flags(environment) if around.in_image and with_peers else []
    sources = [read_variables(environment, catalogue), more_flags, list(flags)]
    files = [
        each.value for source in sources for each in source if each.flag is own.FLAGS["config"]
    ]
    defaults = [Given(own.FLAGS[name], each, "the image") for name, each in around.defaults.items()]
    sources = [defaults, read_config_file(files[-1], ALL_FLAGS) if files else [], *sources]

    givens = _last_of_each(given for source in sources for given in _added_up(source))
    settings = Settings.of(_last_of_each(part for given in givens for part in _opened(given)))
    if with_peers:
        settings.warnings += unknown_variables(environment, catalogue)
    return settings


def refuse_unknown_flags(words: Sequence[str], where: str = "") -> None:
    if unknown := next(filter(is_flag, words), None):
        name = unknown.partition("=")[0]
        raise ConfigError(f"unrecognized argument {name!r}{where}{ALL_FLAGS.hint(name)}")


def _more_flags(environment: Mapping[str, str]) -> list[Given]:
    where = f" in ${_MORE_WORDS}"
    givens, others = scan(split_words(environment.get(_MORE_WORDS, "")), ALL_FLAGS)
    refuse_unknown_flags(others, where)
    if others:
        raise ConfigError(f"a word{where} belongs to no flag; quote a value that has spaces")
    return [given._replace(origin=given.origin + where) for given in givens]


def _added_up(source: Iterable[Given]) -> Iterable[Given]:
    so_far: dict[Flag, list[str]] = {}
    for given in source:
        if given.flag.kind.adds_up:
            so_far[given.flag] = [*so_far.get(given.flag, ()), *given.value]
        yield given._replace(value=so_far.get(given.flag, given.value))


def _last_of_each(givens: Iterable[Given]) -> list[Given]:
    last: dict[Flag, Given] = {}
    for given in givens:
        last.pop(given.flag, None)
        last[given.flag] = given
    return list(last.values())


def _opened(given: Given) -> list[Given]:
    prefix = given.flag.section
    return read_keys(given.value, prefix, given.origin, ALL_FLAGS) if prefix else [given]
