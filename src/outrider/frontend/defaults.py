"""Reads how a model's makers want it sampled, from its generation config or the like."""

import math
import random
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from outrider.api.config import Config
from outrider.api.errors import ModelError, RequestError
from outrider.api.params import SamplingParams, with_changes
from outrider.api.sampling_settings import LLAMA_CPP_DEFAULTS, Settings, resolve
from outrider.sampling.bans import SequenceBiases
from outrider.system.files import read_model_json
from outrider.text.tokenizer import Tokenizer
from outrider.weights.checkpoint import Checkpoint

_FILE = "generation_config.json"
# What old versions of transformers wrote into every config.json, whatever the makers wanted.
_BOILERPLATE = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "typical_p": 1.0}
_BOILERPLATE_MAX_LENGTH = 20
_GGUF_KEYS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "general.sampling.penalty_last_n": "repeat_last_n",
    "general.sampling.xtc_probability": "xtc_probability",
    "general.sampling.xtc_threshold": "xtc_threshold",
    "general.sampling.mirostat": "mirostat",
    "general.sampling.mirostat_tau": "mirostat_tau",
    "general.sampling.mirostat_eta": "mirostat_eta",
    "general.sampling.sequence": "samplers",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
# The parameters of an Ollama model that concern sampling, by the names of a generation config.
_OLLAMA_KEYS = {
    **{key: key for key in ("temperature", "top_k", "top_p", "min_p", "typical_p")},
    **{key: key for key in ("repeat_last_n", "presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
    "seed": "ollama.seed",
}
# The keys that change replies in ways that we lack, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": ([],),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "top_h": (),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "min_length": (0, 1),
    "max_time": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "token_healing": (False,),
    "watermarking_config": (),
}

_Run = Annotated[list[int], Field(min_length=1)]
_Texts = Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)]


@dataclass(frozen=True, kw_only=True)
class ModelRules:
    """Holds the rules for every reply of a model, whatever its request asks for."""

    biases: SequenceBiases = field(default_factory=SequenceBiases)
    stop: Sequence[str] = ()
    max_tokens_limit: int | None = None
    max_tokens_if_unlimited: int | None = None
    seeds: random.Random | None = None

    def seeded(self, params: SamplingParams) -> SamplingParams:
        if self.seeds and params.seed is None:
            return with_changes(params, seed=self.seeds.getrandbits(63))
        return params

    def applied_to(self, params: SamplingParams) -> SamplingParams:
        """Add the limits on length, and the model's stop strings unless `ignore_eos` is set."""
        if self.stop and not params.ignore_eos:
            params = with_changes(params, stop=(*params.stop, *filter(None, self.stop)))
        limits = params.max_tokens or self.max_tokens_if_unlimited, self.max_tokens_limit
        if (most := min(filter(None, limits), default=None)) and most != params.max_tokens:
            params = with_changes(params, max_tokens=most, min_tokens=min(params.min_tokens, most))
        return params


class _Defaults(BaseModel):
    """Holds the keys of a generation config that a request can override, under our names."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    typical_p: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    repeat_last_n: int | None = None
    samplers: str | None = None
    seed: int | None = Field(None, alias="ollama.seed")  # Other files' seeds were for training.
    max_tokens: int | None = Field(None, alias="max_new_tokens")
    min_tokens: int | None = Field(None, alias="min_new_tokens")
    max_length: int | None = None


class _GenerationConfig(_Defaults):
    do_sample: bool | None = None
    stop_strings: _Texts = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Run] = []
    sequence_bias: list[tuple[_Run, Annotated[float, Field(le=1e30)]]] = []

    def defaults(self) -> dict[str, Any]:
        found = self.model_dump(include=set(_Defaults.model_fields), exclude_none=True)
        if self.max_length == _BOILERPLATE_MAX_LENGTH:
            del found["max_length"]
        if self.do_sample is not None:
            found["temperature"] = found.get("temperature", 1.0) if self.do_sample else 0.0
        return found

    def rules(self, tokenizer: Tokenizer, vocab_size: int, config: Config) -> ModelRules:
        # As in transformers, an end token alone is no bad word: no reply could end otherwise.
        ends = [[token] for token in tokenizer.end_tokens]
        banned = [run for run in self.bad_words_ids if run not in ends]
        banned += ([token] for token in self.suppress_tokens)
        biases = {tuple(run): bias for run, bias in self.sequence_bias}
        biases |= {tuple(run): -math.inf for run in banned}
        # An id outside the vocabulary is never chosen, so it needs no rule.
        known = range(vocab_size)
        return ModelRules(
            biases=SequenceBiases(
                {run: bias for run, bias in biases.items() if run[-1] in known},
                never_first=[token for token in self.begin_suppress_tokens if token in known],
            ),
            stop=self.stop_strings,
            max_tokens_limit=config.max_tokens_limit,
            max_tokens_if_unlimited=config.max_tokens_if_unlimited,
            seeds=None if config.seed_of_seeds is None else random.Random(config.seed_of_seeds),
        )


def read_generation_config(
    checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int, config: Config
) -> tuple[Settings, ModelRules]:
    """Return the defaults of requests, in which the config's beat the model's, and the rules."""
    source, keys = _keys_of(checkpoint) if config.generation_config == "auto" else ("", {})
    keys = {key: value for key, value in keys.items() if value is not None}
    try:
        _refuse_unsupported(keys)
        parsed = _GenerationConfig(**{_GGUF_KEYS.get(key, key): keys[key] for key in keys})
        of_the_model = {**config.sampling_fallbacks, **parsed.defaults()}
        defaults = merge_settings(of_the_model, config.sampling_defaults)
        resolve({**defaults, "stop": parsed.stop_strings})
    except ValidationError as error:
        problem = "; ".join(f"{each['loc'][0]}: {each['msg']}" for each in error.errors()[:3])
    except RequestError as error:
        problem = str(error)
    else:
        return defaults, parsed.rules(tokenizer, vocab_size, config)
    raise ModelError(
        f"{source} of {checkpoint.name}: {problem}. To run without the model's sampling settings, "
        'give --generation-config none, or generation_config="none" in Python'
    )


def merge_settings(defaults: Settings, given: Settings) -> dict[str, Any]:
    """Override the defaults. A given `max_tokens` also lowers a default `min_tokens`."""
    merged = {**defaults, **given}
    if given.get("max_tokens") and "min_tokens" in defaults and "min_tokens" not in given:
        merged["min_tokens"] = min(defaults["min_tokens"], given["max_tokens"])
    return merged


def _keys_of(checkpoint: Checkpoint) -> tuple[str, Mapping[str, Any]]:
    """Return where the settings are, for messages, and the keys there."""
    if checkpoint.is_gguf:
        metadata = {key: checkpoint.gguf_metadata.get(key) for key in _GGUF_KEYS}
        if not checkpoint.ollama:
            return "the metadata", metadata
        return "the parameters", metadata | _of_ollama(checkpoint.ollama.fields("params"))
    if (path := checkpoint.path / _FILE).is_file():
        return _FILE, read_model_json(path)
    keys = checkpoint.config  # Models from before that file existed have the same keys here.
    return "config.json", {key: keys[key] for key in keys if keys[key] != _BOILERPLATE.get(key)}


def _of_ollama(parameters: Mapping[str, Any]) -> dict[str, Any]:
    keys = {ours: parameters[key] for key, ours in _OLLAMA_KEYS.items() if key in parameters}
    if keys.get("max_new_tokens") in (0, -1, -2):  # These set no limit.
        del keys["max_new_tokens"]
    if keys.get("ollama.seed") == -1:
        del keys["ollama.seed"]
    if "repetition_penalty" in keys:
        keys.setdefault("repeat_last_n", LLAMA_CPP_DEFAULTS["repeat_last_n"])
    return keys


def _refuse_unsupported(keys: Mapping[str, Any]) -> None:
    found = [
        f"{key} {reprlib.repr(keys[key])}"
        for key, neutral in _UNSUPPORTED.items()
        if key in keys and keys[key] not in neutral
    ]
    if found:
        raise RequestError(f"{', '.join(found)} cannot be honoured")
