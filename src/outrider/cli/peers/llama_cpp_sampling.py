"""Translates llama.cpp's sampling flags, which bring its defaults with them."""

from outrider.api.errors import RequestError
from outrider.api.sampling_settings import LLAMA_CPP_DEFAULTS, LLAMA_CPP_RANDOM_SEEDS, resolve
from outrider.cli.peers.rules import honoured, refused, without_effect
from outrider.cli.settings import own
from outrider.cli.settings.flag import Flag, Others, Outcome, Refusal
from outrider.cli.settings.kinds import NAMES, WHOLE

# A flag behaves as in llama.cpp only with its other defaults: `--temp 2` without top-k is noise.
DEFAULTS = {"sampling-fallbacks": LLAMA_CPP_DEFAULTS}


def _default(name: str, value: object) -> Outcome:
    try:
        resolve({name.replace("-", "_"): value})
    except RequestError as error:
        return Refusal(str(error))
    return {name: value} | DEFAULTS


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
        "--repeat-last-n",
        WHOLE,
        "The default of `repeat_last_n`",
        lambda count, _: _default("repeat-last-n", count),
    ),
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
    *without_effect(
        "the sampler that it tunes is not supported",
        "--dry-base X",
        "--dry-allowed-length X",
        "--dry-penalty-last-n X",
        "--dry-sequence-breaker X",
        "--mirostat-lr X",
        "--mirostat-ent X",
        "--xtc-threshold X",
        "--dynatemp-exp X",
        "--adaptive-decay X",
    ),
    *refused(
        "that sampler is not supported",
        "--mirostat X",
        "--dry-multiplier X",
        "--xtc-probability X",
        "--dynatemp-range X",
        unless=["0"],
    ),
    *refused("that sampler is not supported", "--typical --typical-p X", unless=["1"]),
    *refused(
        "that sampler is not supported",
        "--top-nsigma --top-n-sigma X",
        "--adaptive-target X",
        unless=["-1"],
    ),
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
