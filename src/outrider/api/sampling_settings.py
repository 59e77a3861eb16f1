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

from outrider.api.errors import RequestError, check_count, did_you_mean
from outrider.api.options import Options
from outrider.api.params import SamplingParams, with_changes, with_plain_numbers

Settings = Mapping[str, Any]

# The samplers that we have, in the order that they run in, with the settings that turn each off.
_OFF: dict[str, Settings] = {
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
}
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
VLLM_SAMPLERS = ("penalties", "temperature", "top_k", "top_p", "min_p")
LLAMA_CPP_SAMPLERS = ("penalties", "top_k", "top_p", "min_p", "temperature")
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
    samplers = sampler_names(fields.pop("samplers", ()))
    window, max_length = fields.pop("repeat_last_n", None), fields.pop("max_length", None)
    if window is not None:
        check_count("repeat_last_n", window, -1, error=RequestError)
    if max_length is not None:
        check_count("max_length", max_length, 1, error=RequestError)
    params = with_plain_numbers(SamplingParams(**fields))
    ours = [name for name in samplers if name in LLAMA_CPP_SAMPLERS]
    if samplers:
        params = _with_only(ours, params)
    if all(getattr(params, name) == off for name, off in _OFF["penalties"].items()):
        ours = [name for name in ours if name != "penalties"]  # Their place changes nothing.
    _check_order(ours)
    return params, Options(
        temperature_last=ours[-1:] == ["temperature"],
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


def _check_order(samplers: list[str]) -> None:
    for order in (LLAMA_CPP_SAMPLERS, VLLM_SAMPLERS):
        if samplers == [name for name in order if name in samplers]:
            return
    expected = "penalties, top_k, top_p, min_p, with temperature before top_k or last"
    raise RequestError(f"samplers must be in this order: {expected}", "samplers")
