"""Brings the sources of settings together, in their order of precedence."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.cli.peers import adaptive, llama_cpp, llama_cpp_sampling, vllm, vllm_speculation
from outrider.cli.settings import own
from outrider.cli.settings.command_line import is_flag, scan, split_words
from outrider.cli.settings.config_file import read_config_file, read_keys
from outrider.cli.settings.effective import Chosen, Settings
from outrider.cli.settings.flag import Catalogue, Flag, Given, problem
from outrider.cli.settings.variables import read_variables, refuse_a_misnamed_key, variable_warnings

_PEERS_FLAGS = (
    *vllm.FLAGS,
    *vllm_speculation.FLAGS,
    *adaptive.FLAGS,
    *llama_cpp.FLAGS,
    *llama_cpp_sampling.FLAGS,
)
_CONFIG = own.FLAGS["config"]
_IMAGE = "the image"
_MORE_WORDS = "EXTRA_ARGS"

OUR_FLAGS = Catalogue(own.FLAGS.values())
ALL_FLAGS = Catalogue([*own.FLAGS.values(), *_PEERS_FLAGS])
MODEL_FLAGS = Catalogue(own.FLAGS[s.name] for group in own.MODEL_GROUPS.values() for s in group)
_IMAGE_FLAGS = Catalogue([*own.FLAGS.values(), *_PEERS_FLAGS, *adaptive.IMAGE_VARIABLES])


@dataclass(frozen=True)
class Surroundings:
    """
    Attributes:
        in_image: Only there are variables with names as general as SPEC_METHOD taken to be ours.
        defaults: The image's values for the settings that no source gives.
    """

    environment: Mapping[str, str]
    in_image: bool = False
    defaults: Callable[[Settings], Mapping[str, Any]] = lambda _: {}


def gather(flags: Sequence[Given], around: Surroundings, with_peers: bool) -> Settings:
    """Flags beat variables, which beat the config file."""
    environment = around.environment
    catalogue = (_IMAGE_FLAGS if around.in_image else ALL_FLAGS) if with_peers else OUR_FLAGS
    more_flags = _more_flags(environment) if around.in_image and with_peers else []
    sources = [read_variables(environment, catalogue), more_flags, list(flags)]
    sources = [_config_file(sources), *sources]

    ranked = (
        each._replace(rank=n) for n, source in enumerate(sources) for each in _added_up(source)
    )
    # A later JSON flag replaces an earlier one whole. Only then do its keys meet the flat flags.
    keys = (key for given in _last_of_each(ranked) for key in _keys_of(given))
    settings = Settings.of(_last_of_each(keys))
    if with_peers:
        settings.warnings += variable_warnings(environment, catalogue)
        if not settings.get("api-key"):
            refuse_a_misnamed_key(environment, catalogue)
    for name, value in around.defaults(settings).items():
        settings.chosen.setdefault(name, Chosen(value, _IMAGE, secret=False, rank=0))
    return settings


def unknown_flags(words: Sequence[str], where: str = "") -> Iterator[Given]:
    """Yield a problem for each. It shows only the name, since the rest may be a secret."""
    for parts in map(str.split, words):
        if parts and is_flag(parts[0]):
            name = parts[0].partition("=")[0]
            yield problem(
                f"{name} and what follows it{where} came as one word; split them"
                if len(parts) > 1
                else f"unrecognized argument {name!r}{where}{ALL_FLAGS.hint(name)}"
            )


def _config_file(sources: Iterable[Sequence[Given]]) -> list[Given]:
    """Read the one that the highest source names."""
    named = [{each.value: None for each in source if each.flag is _CONFIG} for source in sources]
    match [*next(filter(None, reversed(named)), ())]:
        case []:
            return []
        case [name]:
            return read_config_file(name, ALL_FLAGS)
        case names:
            return [problem(f"only one config file is read; merge {' and '.join(names)}")]


def _more_flags(environment: Mapping[str, str]) -> list[Given]:
    where = f" in ${_MORE_WORDS}"
    givens, others = scan(split_words(environment.get(_MORE_WORDS, "")), ALL_FLAGS)
    problems = [*unknown_flags(others, where)]
    if others and not problems:
        problems = [problem(f"a word{where} belongs to no flag; quote a value that has spaces")]
    return [*(given._replace(origin=given.origin + where) for given in givens), *problems]


def _added_up(source: Iterable[Given]) -> Iterable[Given]:
    """A repeated flag that adds up gets the values of those before it too."""
    so_far: dict[Flag, list[str]] = {}
    for given in source:
        if given.flag.kind.adds_up:
            so_far.setdefault(given.flag, []).extend(given.value)
        yield given._replace(value=so_far.get(given.flag, given.value))


def _last_of_each(givens: Iterable[Given]) -> list[Given]:
    last: dict[Flag, Given] = {}
    for given in givens:
        last.pop(given.flag, None)
        last[given.flag] = given
    return list(last.values())


def _keys_of(given: Given) -> list[Given]:
    """A flag that holds no JSON object stands for itself."""
    if not given.flag.section:
        return [given]
    keys = read_keys(given.value, given.flag.section, given.origin, ALL_FLAGS)
    return [key._replace(rank=given.rank) for key in keys]
