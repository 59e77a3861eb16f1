"""Turns sampling settings, by name, into what the sampler takes.

A request, the server's flags and the model's files each give some of the settings. They are the
fields of `SamplingParams`, and three more:

- `samplers` is llama.cpp's list of the samplers that are on, in their order.
- `repeat_last_n` is the number of last tokens that the penalties count, or -1 for all.
- `max_length` limits the prompt plus the reply, where nothing gives `max_tokens`.
"""

import re
import reprlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from outrider.api.errors import RequestError, check_count
from outrider.api.options import Options
from outrider.api.params import SamplingParams, with_changes, with_plain_numbers
from outrider.api.suggestions import did_you_mean

Settings = Mapping[str, Any]

# The samplers that we have, with the settings that turn each off.
_OFF: dict[str, Settings] = {
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "dry": {"dry_multiplier": 0.0},
    "top_n_sigma": {"top_n_sigma": -1.0},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1.0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "xtc": {"xtc_probability": 0.0},
}
# Every back end has these itself, in these orders. Anything else makes a chain, for the host.
_BUILT_IN = (
    ("penalties", "temperature", "top_k", "top_p", "min_p"),
    ("penalties", "top_k", "top_p", "min_p", "temperature"),
)
# All of llama.cpp's. The ones that we lack do nothing unless a field that we refuse turns them on.
_BY_LETTER = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "f": "tfs_z",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
    "a": "adaptive_p",
}
_BY_SPELLING = {name.replace("_", ""): name for name in _BY_LETTER.values()} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "tfs": "tfs_z",
    **dict.fromkeys(("typ", "typical", "typicalp"), "typ_p"),
}
# vLLM's order, with typical sampling where transformers has it.
DEFAULT_SAMPLERS = tuple(_BY_LETTER[letter] for letter in "edtskpmyx")
LLAMA_CPP_SAMPLERS = tuple(_BY_LETTER[letter] for letter in "edskypmxt")
LLAMA_CPP_DEFAULTS: Settings = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "samplers": ";".join(LLAMA_CPP_SAMPLERS),
    "repeat_last_n": 64,
}
LLAMA_CPP_RANDOM_SEEDS = (-1, 0xFFFFFFFF)


def resolve(settings: Settings, **options: Any) -> tuple[SamplingParams, Options]:
    """Check the settings and convert them. `options` are further fields of the `Options`."""
    fields = dict(settings)
    samplers = sampler_names(fields.pop("samplers", ())) or DEFAULT_SAMPLERS
    window, max_length = fields.pop("repeat_last_n", None), fields.pop("max_length", None)
    if window is not None:
        check_count("repeat_last_n", window, -1, error=RequestError)
    if max_length is not None:
        check_count("max_length", max_length, 1, error=RequestError)
    params = with_plain_numbers(SamplingParams(**fields))
    # As in llama.cpp, mirostat takes the place of every sampler but the temperature.
    order = ("temperature",) if params.mirostat else samplers
    params = _with_only(order, params)
    on = _samplers_that_are_on(params)
    steps = [(name, on[name]) for name in dict.fromkeys([*order, *on]) if name in on]
    names = [name for name, _ in steps]
    is_built_in = any(names == [name for name in each if name in names] for each in _BUILT_IN)
    return params, Options(
        choices=int(params.n),
        prompt_logprobs=params.prompt_logprobs,
        keep_stop_string=bool(params.include_stop_str_in_output),
        keep_special_tokens=not params.skip_special_tokens,
        samplers=tuple(samplers),
        chain=() if is_built_in else tuple(steps),
        temperature_last=names[-1] == "temperature",
        penalty_window=sys.maxsize if window == -1 else window,
        max_length=None if "max_tokens" in fields else max_length,
        **options,
    )


def sampler_names(given: str | Sequence[str]) -> list[str]:
    """Read a list of names, names between semicolons, or a string with a letter for each."""
    if isinstance(given, str):
        if given.lower() not in _BY_SPELLING and set(given) <= _BY_LETTER.keys():
            return [_BY_LETTER[letter] for letter in dict.fromkeys(given)]
        given = [name for name in re.split(r"[;,\s]", given) if name]
    return list(dict.fromkeys(map(_sampler_name, dict.fromkeys(given))))


def _sampler_name(spelling: str) -> str:
    word = str(spelling)[:32].lower()
    if name := _BY_SPELLING.get(re.sub("[-_]", "", word)) or _BY_LETTER.get(word):
        return name
    hint = did_you_mean(word, _BY_LETTER.values())
    raise RequestError(f"samplers has the unknown name {reprlib.repr(spelling)}{hint}", "samplers")


def _with_only(samplers: Sequence[str], params: SamplingParams) -> SamplingParams:
    for name, off in _OFF.items():
        if name not in samplers:
            params = with_changes(params, **off)
    if "temperature" not in samplers and params.temperature:
        params = with_changes(params, temperature=1.0)
    return params


def _samplers_that_are_on(params: SamplingParams) -> dict[str, float]:
    """Return the main setting of each sampler that can change a token, by the sampler's name."""
    penalizes = any(getattr(params, name) != off for name, off in _OFF["penalties"].items())
    dry = params.dry_multiplier and params.dry_base >= 1 and params.dry_penalty_last_n
    every = {
        "penalties": (penalizes, params.repetition_penalty),
        "dry": (dry, params.dry_multiplier),
        "top_n_sigma": (params.top_n_sigma > 0, params.top_n_sigma),
        "top_k": (params.top_k > 0, params.top_k),
        "typ_p": (params.typical_p < 1, params.typical_p),
        "top_p": (params.top_p < 1, params.top_p),
        "min_p": (params.min_p > 0, params.min_p),
        "xtc": (params.xtc_probability and params.xtc_threshold <= 0.5, params.xtc_threshold),
        "temperature": (True, params.temperature),
        f"mirostat_{int(params.mirostat)}": (params.mirostat, params.mirostat_tau),
    }
    return {name: float(setting) for name, (is_on, setting) in every.items() if is_on}
