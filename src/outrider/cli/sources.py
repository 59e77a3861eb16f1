"""Merges flags, environment variables and the config file, in their order of precedence."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from outrider.api.errors import ConfigError
from outrider.cli.peers import adaptive, llama_cpp, llama_cpp_sampling, vllm, vllm_speculation
from outrider.cli.settings import own
from outrider.cli.settings.command_line import is_flag, scan, split_words
from outrider.cli.settings.config_file import read_config_file, read_keys
from outrider.cli.settings.effective import EffectiveSettings, SettingsError
from outrider.cli.settings.flag import Flag, FlagTable, Given, problem
from outrider.cli.settings.kinds import SCALED_ADAPTERS
from outrider.cli.settings.variables import check_variables, read_variables

_PEERS = (vllm, vllm_speculation, adaptive, llama_cpp, llama_cpp_sampling)
_FLAGS = [*own.FLAGS.values(), *(flag for peer in _PEERS for flag in peer.FLAGS)]
_CONFIG, _MODELS = own.FLAGS["config"], own.FLAGS["models"]
_MORE_WORDS = "EXTRA_ARGS"
_MOST_PROBLEMS = 50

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

    settings = _merged(sources)
    _add_entries(settings, sources)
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


def _merged(sources: Iterable[Sequence[Given]]) -> EffectiveSettings:
    ranked = (
        each._replace(rank=n) for n, source in enumerate(sources) for each in _added_up(source)
    )
    # A later JSON flag replaces an earlier one whole. Only then do its keys meet the flat flags.
    keys = (key for given in _last_of_each(ranked) for key in _keys_of(given))
    return EffectiveSettings.of(_last_of_each(keys))


def _add_entries(settings: EffectiveSettings, sources: Sequence[Sequence[Given]]) -> None:
    """Give each listed model its settings. A name from a higher source picks the file's entry."""
    one, several = settings.chosen.get("model"), settings.chosen.get("models")
    if not several:
        return
    if one and one.rank == several.rank:
        raise ConfigError(f"{one.origin} and {several.origin} both name models; keep one of them")
    is_one = one is not None and one.rank > several.rank
    settings.chosen.pop("models" if is_one else "model", None)
    naming = one if one and is_one else several
    in_file = next((each for each in sources[0] if each.flag is _MODELS), None)
    entries = _entries_in(in_file, sources) if in_file else []
    if naming.rank:
        known = {name: each for each in reversed(entries) for name in _names_of(each)}
        entries = [
            known.get(name) or _merged([*sources, [Given(own.FLAGS["model"], name, naming.origin)]])
            for name in ([naming.value] if is_one else naming.value)
        ]
    settings.entries = entries
    for entry in entries:
        settings.without_effect |= entry.without_effect
        entry.chosen.pop("models", None)


def _entries_in(listed: Given, sources: Sequence[Sequence[Given]]) -> list[EffectiveSettings]:
    entries, problems = [], list[str]()
    for number, entry in enumerate(listed.value, start=1):
        where = f"entry {number} of {listed.origin}"
        keys = entry if isinstance(entry, dict) else {"model": entry}
        try:
            alone = _merged([givens := read_keys(keys, "--", where, ALL_FLAGS)])
            entries.append(_merged([*sources, givens]))
        except SettingsError as error:
            problems += error.lines
            if len(problems) > _MOST_PROBLEMS:  # The hint for each unknown key takes milliseconds.
                break
            continue
        problems += (
            f"{given.origin} is a setting of the whole server; move it out of `models`"
            for name, given in alone.chosen.items()
            if name in own.OF_THE_SERVER or name[0] == "$"
        )
        if not alone.get("model"):
            problems.append(f"{where} names no model; give it a line like `model: owner/name`")
    if problems:
        raise SettingsError(problems)
    return entries


def _names_of(entry: EffectiveSettings) -> list[str]:
    return [entry.get("model"), *(entry.get("served-model-name") or ())]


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
    so_far: dict[Flag, list[Any]] = {}
    for given in source:
        # llama.cpp numbers adapters in the order of --lora and --lora-scaled together.
        flag = own.FLAGS["lora"] if given.flag.kind is SCALED_ADAPTERS else given.flag
        if flag.kind.adds_up:
            so_far.setdefault(flag, []).extend(given.value)
        yield given._replace(value=so_far.get(flag, given.value))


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
