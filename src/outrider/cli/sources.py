"""Merges flags, environment variables and the config file, in their order of precedence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from outrider.cli.peers import adaptive, llama_cpp, llama_cpp_sampling, vllm, vllm_speculation
from outrider.cli.settings import own
from outrider.cli.settings.command_line import is_flag, scan, split_words
from outrider.cli.settings.config_file import read_config_file, read_keys
from outrider.cli.settings.effective import EffectiveSettings
from outrider.cli.settings.flag import Flag, FlagTable, Given, problem
from outrider.cli.settings.variables import check_variables, read_variables

_PEERS = (vllm, vllm_speculation, adaptive, llama_cpp, llama_cpp_sampling)
_FLAGS = [*own.FLAGS.values(), *(flag for peer in _PEERS for flag in peer.FLAGS)]
_CONFIG = own.FLAGS["config"]
_MORE_WORDS = "EXTRA_ARGS"

OUR_FLAGS = FlagTable(own.FLAGS.values())
ALL_FLAGS = FlagTable(_FLAGS)
MODEL_FLAGS = FlagTable(own.FLAGS[s.name] for group in own.MODEL_GROUPS.values() for s in group)
# Only in the image are variables with names as general as SPEC_METHOD taken to be ours.
_IMAGE_FLAGS = FlagTable([*_FLAGS, *adaptive.IMAGE_VARIABLES])


def gather(
    flags: Sequence[Given], environment: Mapping[str, str], image_port: int | None, with_peers: bool
) -> EffectiveSettings:
    """Let flags beat variables, which beat the config file, which beats the image's defaults."""
    in_image = image_port is not None
    table = (_IMAGE_FLAGS if in_image else ALL_FLAGS) if with_peers else OUR_FLAGS
    more_flags = _more_flags(environment) if in_image and with_peers else []
    sources = [read_variables(environment, table), more_flags, list(flags)]
    sources = [_config_file(sources), *sources]

    ranked = (
        each._replace(rank=n) for n, source in enumerate(sources) for each in _added_up(source)
    )
    # A later JSON flag replaces an earlier one whole. Only then do its keys meet the flat flags.
    keys = (key for given in _last_of_each(ranked) for key in _keys_of(given))
    settings = EffectiveSettings.of(_last_of_each(keys))
    if with_peers:
        settings.warnings += check_variables(environment, table, bool(settings.get("api-key")))
    if in_image:
        # A container's loopback cannot be reached, and llama.cpp's flags imply its port.
        model = settings.chosen.get("model")
        port = llama_cpp.PORT if model and model.origin in llama_cpp.MODEL_SPELLINGS else image_port
        for name, value in (("host", "0.0.0.0"), ("port", port)):
            settings.chosen.setdefault(name, Given(own.FLAGS[name], value, "the image"))
    return settings


def unknown_flags(words: Sequence[str], where: str = "") -> Iterator[Given]:
    """Yield a problem for each flag among the words. It shows no value, which may be a secret."""
    for parts in map(str.split, words):
        if parts and is_flag(parts[0]):
            name = parts[0].partition("=")[0]
            yield problem(
                f"{name} and what follows it{where} came as one word; split them"
                if len(parts) > 1
                else f"unrecognized argument {name!r}{where}{ALL_FLAGS.hint(name)}"
            )


def _config_file(sources: Iterable[Sequence[Given]]) -> list[Given]:
    """Read the config file that the highest source names."""
    named = [{each.value: None for each in source if each.flag is _CONFIG} for source in sources]
    names = [*next(filter(None, reversed(named)), ())]
    if len(names) > 1:
        return [problem(f"only one config file is read; merge {' and '.join(names)}")]
    return read_config_file(names[0], ALL_FLAGS) if names else []


def _more_flags(environment: Mapping[str, str]) -> list[Given]:
    where = f" in ${_MORE_WORDS}"
    givens, others = scan(split_words(environment.get(_MORE_WORDS, "")), ALL_FLAGS)
    problems = [*unknown_flags(others, where)]
    if others and not problems:
        problems = [problem(f"a word{where} belongs to no flag; quote a value that has spaces")]
    return [*(given._replace(origin=given.origin + where) for given in givens), *problems]


def _added_up(source: Iterable[Given]) -> Iterable[Given]:
    """Give a repeated flag that adds up the values of those before it too."""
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
    """Expand a flag that holds a JSON object into its keys. Any other stands for itself."""
    if not given.flag.section:
        return [given]
    keys = read_keys(given.value, given.flag.section, given.origin, ALL_FLAGS)
    return [key._replace(rank=given.rank) for key in keys]
