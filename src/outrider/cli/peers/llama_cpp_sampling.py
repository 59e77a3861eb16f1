"""Translates llama.cpp's sampling flags, which bring its defaults with them."""

from functools import partial

from outrider.api.errors import RequestError
from outrider.api.sampling_settings import LLAMA_CPP_DEFAULTS, LLAMA_CPP_RANDOM_SEEDS, resolve
from outrider.cli.peers.rules import honoured, refused, without_effect
from outrider.cli.settings import own
from outrider.cli.settings.flag import Flag, Others, Outcome, Refusal
from outrider.cli.settings.kinds import NAMES, NUMBER, TEXTS, WHOLE

# A flag behaves as in llama.cpp only with its other defaults: `--temp 2` without top-k is noise.
DEFAULTS = {"sampling-fallbacks": LLAMA_CPP_DEFAULTS}
_OTHER_SAMPLERS = {
    "repeat_last_n": ("--repeat-last-n", WHOLE),
    "typical_p": ("--typical --typical-p", NUMBER),
    "top_n_sigma": ("--top-nsigma --top-n-sigma", NUMBER),
    "xtc_probability": ("--xtc-probability", NUMBER),
    "xtc_threshold": ("--xtc-threshold", NUMBER),
    "dry_multiplier": ("--dry-multiplier", NUMBER),
    "dry_base": ("--dry-base", NUMBER),
    "dry_allowed_length": ("--dry-allowed-length", WHOLE),
    "dry_penalty_last_n": ("--dry-penalty-last-n", WHOLE),
    "dry_sequence_breakers": ("--dry-sequence-breaker", TEXTS),
    "mirostat": ("--mirostat", WHOLE),
    "mirostat_tau": ("--mirostat-ent", NUMBER),
    "mirostat_eta": ("--mirostat-lr", NUMBER),
}


def _default(name: str, value: object) -> Outcome:
    try:
        resolve({name.replace("-", "_"): value})
    except RequestError as error:
        return Refusal(str(error))
    return {name: value} | DEFAULTS


def _default_of(name: str, value: object, _: Others) -> Outcome:
    if isinstance(value, list):  # The word `none` turns the default sequence breakers off.
        value = [each.replace("\\n", "\n") for each in value if each != "none"]
    return _default(name.replace("_", "-"), value)


def _same_as(name: str, spellings: str) -> Flag:
    kind = own.FLAGS[name].kind
    return honoured(spellings, kind, f"`--{name}`", lambda value, _: _default(name, value))


def _length(count: int, _: Others) -> Outcome:
    return dict.fromkeys(("max-tokens", "max-tokens-if-unlimited"), None if count < 0 else count)


def _samplers(names: list[str], _: Others) -> Outcome:
    return _default("samplers", ";".join(names)) if any(names) else Refusal("it names no sampler")


def _seed_of_each_request(seed: int, _: Others) -> Outcome:
    return {"seed": None if seed in LLAMA_CPP_RANDOM_SEEDS else seed}


def _either_peers_seed(seed: int, others: Others) -> Outcome:
    """Guess whose --seed this is. Under vLLM's, one prompt still gets many different replies."""
    signs = {"-m", "--hf-repo", *(flag.spellings[0] for flag in FLAGS)} - {"--seed"}
    if signs & others.keys() or str(others.get("--model")).lower().endswith(".gguf"):
        return _seed_of_each_request(seed, others)
    return {"seed-of-seeds": seed}


FLAGS: list[Flag] = [
    honoured(
        "--n-predict --predict -n $LLAMA_ARG_N_PREDICT",
        WHOLE,
        "`--max-tokens`, and also the limit of a request that gives -1",
        _length,
    ),
    _same_as("temperature", "--temp $LLAMA_ARG_TEMPERATURE"),
    _same_as("top-k", "$LLAMA_ARG_TOP_K"),
    _same_as("top-p", "$LLAMA_ARG_TOP_P"),
    _same_as("min-p", "$LLAMA_ARG_MIN_P"),
    _same_as("repetition-penalty", "--repeat-penalty $LLAMA_ARG_REPEAT_PENALTY"),
    _same_as("presence-penalty", "$LLAMA_ARG_PRESENCE_PENALTY"),
    _same_as("frequency-penalty", "$LLAMA_ARG_FREQUENCY_PENALTY"),
    honoured(
        "--samplers --sampler-seq --sampling-seq",
        NAMES._replace(words="one"),
        "The default of `samplers`",
        _samplers,
    ),
    honoured("-s", WHOLE, "The default of `seed`", _seed_of_each_request),
    honoured(
        "--seed",
        WHOLE,
        "As in llama.cpp or as in vLLM, depending on the other flags: see above",
        _either_peers_seed,
    ),
    *(
        honoured(spellings, kind, f"The default of `{name}`", partial(_default_of, name))
        for name, (spellings, kind) in _OTHER_SAMPLERS.items()
    ),
    *without_effect(
        "the sampler that it tunes is not supported", "--dynatemp-exp X", "--adaptive-decay X"
    ),
    *refused("that sampler is not supported", "--dynatemp-range X", unless=["0"]),
    *refused("that sampler is not supported", "--adaptive-target X", unless=["-1"]),
    *refused(
        "send it with each request",
        "--grammar X",
        "--grammar-file X",
        "--json-schema -j X",
        "--json-schema-file -jf X",
        "--logit-bias -l X",
        "--ignore-eos",
        "--special -sp",
    ),
    *refused("send stop with each request", "--reverse-prompt -r X"),
]
