"""Lists our own settings. Each is a flag, a key of the config file and an OUTRIDER_ variable."""

import re
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

from outrider.api.config import (
    MAX_STEP_ROWS,
    BackendName,
    Config,
    DraftKind,
    PoolingType,
    Quantization,
    SpeculationMode,
    Task,
)
from outrider.api.controls import CodeMode, DraftLengths, PlannerControls
from outrider.api.errors import ConfigError
from outrider.cli.settings import kinds
from outrider.cli.settings.flag import Flag, NoEffect, Others, Outcome, Refusal, Translator
from outrider.cli.settings.kinds import COUNT_OR_DEFAULT, NUMBER, SWITCH, TABLE, TEXT, WHOLE
from outrider.frontend.chat.named_templates import refuse_unknown_name
from outrider.server.settings import ServerSettings

VARIABLE_PREFIX = "OUTRIDER_"
# The names that vLLM and llama.cpp have for KV caches of 8 bits or fewer.
QUANTIZED_KV = re.compile(r"(int[48]|fp[48]|nvfp4|turboquant|i?q[458])(_\w+)?", re.IGNORECASE)
# vLLM's and SGLang's names for the formats that load here, and for their kernels.
_STORED_FORMATS = (
    *("fp8", "fbgemm_fp8", "w8a8_fp8", "w8a8_int8", "mxfp4", "mxfp8", "gguf", "compressed-tensors"),
    *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
    *("awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16"),
)
# Ours, and then vLLM's.
_TASKS = {name: name for name in get_args(Task)} | {
    "auto": None,
    "embedding": "embed",
    "score": "rerank",
    "classify": "rerank",
}
_DEFAULTS: dict[str, Any] = {"log_format": "text"} | {
    each.name: getattr(kind, each.name, None)
    for kind in (Config, PlannerControls, ServerSettings)
    for each in fields(kind)
}


@dataclass(frozen=True)
class Setting:
    """Describes a setting. `stored_as` is its field in `Config` or the like, if that differs."""

    name: str
    kind: kinds.ValueKind
    metavar: str | None
    help: str
    stored_as: str | None = None
    translate: Translator | None = None

    @property
    def field(self) -> str:
        return self.stored_as or self.name.replace("-", "_")

    @property
    def default(self) -> Any:
        return _DEFAULTS.get(self.field)

    def flag(self) -> Flag:
        variable = f"${VARIABLE_PREFIX}{self.name.upper().replace('-', '_')}"
        translate = self.translate or (lambda value, _: {self.name: value})
        secret = self.kind in (kinds.KEYS, kinds.MODELS)  # An entry may hold a misplaced key.
        return Flag((f"--{self.name}", variable), self.kind, self.help, translate, secret)


def _device(names: str, _: Others) -> Outcome:
    """Read a device as vLLM or llama.cpp name it. Of llama.cpp's list, the first is used."""
    name = names.partition(",")[0].strip().lower()
    if re.fullmatch(r"(vulkan|rocm|sycl|metal|mtl)\d*", name):
        return NoEffect("the only GPUs that Outrider uses are CUDA ones")
    if name == "none":
        return {"backend": "cpu"}
    return {"device": None if name == "auto" else re.sub(r"^cuda(?=\d)", "cuda:", name)}


def _quantization(name: str, _: Others) -> Outcome:
    if name in _STORED_FORMATS:
        return NoEffect("a quantized model's format is detected from its files")
    return {"quantization": name}


def _kv_cache_dtype(given: str, _: Others) -> Outcome:
    """Read a peer's quantized type as int8, which is at least as precise as any of them."""
    if QUANTIZED_KV.fullmatch(name := given.strip().lower()):
        return {"kv-cache-dtype": "int8"}
    if name in ("float16", "bfloat16", "float32", "half", "float", "f16", "bf16", "f32"):
        return NoEffect("unless it is int8, the KV cache's type follows the model's")
    return {"kv-cache-dtype": None} if name == "auto" else Refusal("it takes auto or int8")


def _step_tokens(count: int | None, _: Others) -> Outcome:
    """Cap the number, which vLLM's users often set to a whole context. 0 is the default."""
    return {"max-num-batched-tokens": min(count, MAX_STEP_ROWS) if count else None}


def _chat_template(given: str, _: Others) -> Outcome:
    try:
        refuse_unknown_name(given)
    except ConfigError as error:
        return Refusal(str(error))
    return {"chat-template": given}


def _generation_config(mode: str, _: Others) -> Outcome:
    """Take vLLM's `vllm` for none, and refuse the folder that vLLM also accepts here."""
    if mode.lower() not in ("auto", "none", "vllm"):
        return Refusal("it takes auto or none; give other values as flags, such as --temperature")
    return {"generation-config": "auto" if mode.lower() == "auto" else "none"}


def _pooling(name: str, _: Others) -> Outcome:
    """Take llama.cpp's two further names too."""
    if name == "none":
        return Refusal("a text always gets one vector, and never one for each token")
    return {"task": "rerank"} if name == "rank" else {"pooling": name}


def _choice(name: str, choices: object, help: str, stored_as: str | None = None) -> Setting:
    words = get_args(choices)
    return Setting(name, kinds.one_of(*words), f"{{{','.join(words)}}}", help, stored_as)


def _switch(name: str, help: str) -> Setting:
    """Describe a switch. One that is on by default is shown, and explained, as `--no-NAME`."""
    return Setting(name, SWITCH, None, help)


SOURCES = (
    Setting("config", TEXT, "FILE", "a YAML or JSON file whose keys are these flags' names"),
    _switch("dry-run", "print each setting and where it came from, and exit"),
)

MODEL = (
    Setting("model", TEXT, "MODEL", "the same as the MODEL argument"),
    Setting(
        "quantization",
        kinds.one_of(*get_args(Quantization), *_STORED_FORMATS),
        f"{{{','.join(get_args(Quantization))}}}",
        "quantize float weights to this type (default: q8_0; quantized ones run as stored)",
        translate=_quantization,
    ),
    Setting(
        "max-model-len",
        COUNT_OR_DEFAULT,
        "N",
        "the context length: prompt plus reply, in tokens (default: the longest that fits)",
    ),
    Setting(
        "chat-template",
        TEXT,
        "FILE",
        "a Jinja file, or a name such as chatml, to use instead of the model's chat template",
        translate=_chat_template,
    ),
    Setting("system-prompt", TEXT, "TEXT", "the system message of chats that have none"),
    Setting(
        "chat-template-kwargs",
        kinds.VARIABLES,
        "JSON",
        """variables of the chat template, like '{"enable_thinking": false}', for requests """
        "that do not set them",
    ),
    Setting(
        "reasoning-budget",
        COUNT_OR_DEFAULT,
        "N",
        "end reasoning after N tokens, unless a request has a budget of its own",
    ),
    Setting(
        "generation-config",
        TEXT,
        "{auto,none}",
        "auto uses the sampling defaults in the model's files, and none ignores them",
        translate=_generation_config,
    ),
    Setting(
        "kv-cache-dtype",
        TEXT,
        "{auto,int8}",
        "int8 keeps keys and values in 8 bits, in about half the memory",
        translate=_kv_cache_dtype,
    ),
    _switch("prefix-cache", "turn off prefix caching: never reuse an earlier prompt's KV cache"),
    Setting(
        "memory-limit",
        kinds.SIZE,
        "SIZE",
        "the most memory to take, like 8GB, which several models share (default: what is free)",
    ),
    Setting(
        "lora",
        kinds.SCALED_ADAPTERS,
        "PATH[:SCALE]",
        "a LoRA adapter for every request that chooses none; may be repeated",
    ),
)

SEVERAL = (
    Setting(
        "models",
        kinds.MODELS,
        "MODEL",
        "the same as several MODEL arguments; in a config file, each can have its own settings",
    ),
    Setting("models-dir", TEXT, "FOLDER", "offer the GGUF files and model folders in this folder"),
    Setting(
        "keep-alive",
        kinds.DURATION,
        "TIME",
        "unload a model that has been idle this long, like 5m; -1 never does "
        "(default: 30m, and never if only one model is served)",
    ),
    Setting(
        "max-loaded-models",
        COUNT_OR_DEFAULT,
        "N",
        "the most models in memory at once (default: as many as fit)",
        translate=lambda count, _: {"max-loaded-models": count or None},
    ),
    Setting(
        "lora-modules",
        kinds.NAMED_ADAPTERS,
        "NAME=PATH",
        "LoRA adapters that a request chooses by giving NAME as its model",
    ),
)

POOLING = (
    Setting(
        "task",
        kinds.one_of(*_TASKS),
        "{generate,embed,rerank}",
        "what the model is for (default: what its files say)",
        translate=lambda name, _: {"task": _TASKS[name]},
    ),
    Setting(
        "pooling",
        kinds.one_of(*get_args(PoolingType), "rank", "none"),
        f"{{{','.join(get_args(PoolingType))}}}",
        "how a text's hidden states become one vector (default: the model's way)",
        translate=_pooling,
    ),
    _switch("normalize-embeddings", "scale each vector to a length of 1, whatever the model says"),
)

SPECULATION = (
    Setting(
        "draft",
        TEXT,
        "MODEL",
        "a smaller model, a draft head, or none (default: the best known one; for a local MODEL "
        "only among those on disk, and auto allows a download)",
    ),
    _choice("draft-kind", DraftKind, "refuse to start unless the draft is of this kind"),
    _choice(
        "speculation",
        SpeculationMode,
        "auto drafts only as many tokens as save time, fixed always drafts --max-draft-tokens, "
        "and off never drafts",
    ),
    Setting(
        "max-draft-tokens",
        WHOLE,
        "N",
        "the most draft tokens for a request in one step "
        "(default: 15; with --speculation fixed, a head's own number or else 4)",
    ),
    _switch("lookup", "turn off n-gram lookup, which drafts by copying from earlier text"),
    _switch("reply-memory", "keep n-gram lookup from copying the replies to earlier requests"),
    Setting(
        "drafter", kinds.TEXTS, "MODULE:CLASS", "a drafter of your own; may be repeated", "drafters"
    ),
    _switch("strict-drafters", "fail the request if a drafter fails, instead of going on without"),
)

BACKEND = (
    _choice(
        "backend",
        BackendName,
        "the built-in CPU kernels, or PyTorch and Triton (default: torch if a GPU is usable)",
    ),
    Setting(
        "device", TEXT, "NAME", "cpu, cuda or cuda:N; also picks the back end", translate=_device
    ),
    Setting(
        "threads", COUNT_OR_DEFAULT, "N", "CPU threads (default: the usable fast physical cores)"
    ),
    Setting(
        "instruction-set",
        TEXT,
        "NAME",
        "avx512-vnni, avx-vnni, avx512-bw, avx2, neon-i8mm, neon-dotprod or portable; "
        "implies --backend cpu (default: the fastest on this processor)",
    ),
    Setting(
        "dtype",
        kinds.FLOAT_TYPE,
        "TYPE",
        "bfloat16 (a GPU's default), float16 or float32; on the CPU, float32 means "
        "--quantization none",
    ),
    Setting("gpu-memory-utilization", NUMBER, "X", "the fraction of the GPU's memory to use"),
    _switch(
        "enforce-eager", "run without CUDA graphs, which starts sooner and decodes more slowly"
    ),
    Setting(
        "max-num-batched-tokens",
        COUNT_OR_DEFAULT,
        "N",
        f"the most tokens in one step, up to {MAX_STEP_ROWS} (default: what suits the hardware)",
        "max_step_rows",
        _step_tokens,
    ),
    Setting("tensor-parallel-size", WHOLE, "N", "split the model across N GPUs"),
)

NODES = (
    Setting("nnodes", WHOLE, "N", "the machines that --tensor-parallel-size is spread over"),
    Setting("node-rank", WHOLE, "N", "this machine's number among them; only node 0 serves HTTP"),
    Setting("master-addr", TEXT, "HOST", "node 0's address, on a private network"),
    Setting(
        "master-port",
        WHOLE,
        "PORT",
        "its port for the other nodes (default: 29501, or in one machine a free one)",
    ),
)

CONTROLS = (
    Setting("step-costs", TABLE, "TABLE", "fixed step times, as TOKENS:MS, like 2:29.7,3:33.1"),
    Setting(
        "expert-costs",
        TABLE,
        "BASE,E,U",
        "for a mixture of experts, first estimates of the ms that a step, each active expert "
        "and each token take, like 27,0.6,0.5",
    ),
    Setting(
        "draft-schedule",
        TABLE,
        "RANGES",
        "the most draft tokens by batch size, like 1:7,2-4:5 or [[1,1,7],[2,4,5]]",
        "schedule",
    ),
    _choice("draft-lengths", DraftLengths, "choose a draft length per request or batch", "lengths"),
    _choice(
        "code-mode",
        CodeMode,
        "track acceptance in code apart from prose: for each request, only while the whole "
        "batch is in one or the other (gated), or never",
    ),
    Setting("min-survival", NUMBER, "X", "skip draft tokens whose chance of acceptance is below X"),
    Setting(
        "explore-every",
        WHOLE,
        "N",
        "verify whole drafts in every Nth step, to keep measuring acceptance; 0 never does "
        "(default: about 1%% of the time)",
    ),
    Setting("length-file", TEXT, "FILE", "read at every step; 'force N' drafts N tokens"),
    Setting(
        "cut-file",
        TEXT,
        "FILE",
        "read at every step; 'tau X' sets --min-survival, and 'live N' verifies at most N tokens",
    ),
    Setting("plan-log", TEXT, "FILE", "append the planner's decisions as JSON lines", "log_file"),
)

SERVER = (
    Setting(
        "served-model-name",
        kinds.NAMES,
        "NAME",
        "the model's name in responses, /v1/models and metrics (default: MODEL)",
        "served_model_names",
    ),
    Setting("host", TEXT, "HOST", "the address to listen on"),
    Setting("port", WHOLE, "PORT", "the port to listen on"),
    _switch("page", "turn off the web UI at / (also --no-webui)"),
    Setting("shutdown-timeout", WHOLE, "SECONDS", "how long requests may run on after SIGTERM"),
)

ACCESS = (
    Setting(
        "api-key",
        kinds.KEYS,
        "KEY",
        "require this API key; may be repeated, and keys never share a prefix cache",
        "api_keys",
    ),
    Setting(
        "allowed-origins",
        kinds.ORIGINS,
        "ORIGINS",
        "the origins that CORS allows, like https://a.example,https://b.example or *",
    ),
    _switch("allow-credentials", "let those origins send cookies"),
    Setting("ssl-certfile", TEXT, "FILE", "serve HTTPS with this PEM certificate"),
    Setting("ssl-keyfile", TEXT, "FILE", "the certificate's private key, if in another file"),
)

CAPACITY = (
    Setting("max-running-requests", WHOLE, "N", "the largest batch for continuous batching"),
    Setting("max-queued-requests", WHOLE, "N", "how many more requests may wait, before a 429"),
    Setting(
        "kv-cache-tokens",
        COUNT_OR_DEFAULT,
        "N",
        "the size of the KV cache that all requests share (default: from the available memory)",
    ),
    Setting(
        "max-tokens-limit",
        COUNT_OR_DEFAULT,
        "N",
        "end every reply after N tokens, even if its request asks for more",
    ),
)

CLUSTER = (
    Setting("replicas", WHOLE, "N", "run N replicas on Ray Serve, behind this one endpoint"),
    Setting("ray-address", TEXT, "ADDRESS", "the Ray cluster to use (default: a new local one)"),
)

LOGS = (
    _choice("log-format", Literal["text", "json"], "plain lines, or one JSON object a line"),
    _switch("log-requests", "log a line for each request, without its text"),
    _switch("log-prompts", "log a line for each request, with its prompt"),
)

REQUEST_DEFAULTS = (
    Setting("max-tokens", COUNT_OR_DEFAULT, "N", "the most tokens to generate"),
    Setting("temperature", NUMBER, "T", "0 is greedy"),
    Setting("top-k", WHOLE, "K", "sample from the K likeliest tokens"),
    Setting("top-p", NUMBER, "P", "sample from the likeliest tokens that add up to P"),
    Setting("min-p", NUMBER, "P", "drop tokens below P times the likeliest"),
    Setting("repetition-penalty", NUMBER, "X", "above 1 discourages repeats"),
    Setting("presence-penalty", NUMBER, "X", "above 0 discourages tokens already in the reply"),
    Setting("frequency-penalty", NUMBER, "X", "the same, once for each time that they appear"),
)

# The keys are the headings of --help, in its order.
_COMMON = {"speculative decoding (on by default)": SPECULATION, "model": MODEL, "hardware": BACKEND}
_RARE = {
    f"other sources of settings (each flag is also an {VARIABLE_PREFIX}* variable)": SOURCES,
    "planner overrides (optional: draft lengths are tuned automatically)": CONTROLS,
}
_SERVING = {
    "server": SERVER,
    "several models and adapters": SEVERAL,
    "embeddings and reranking": POOLING,
    "access": ACCESS,
    "batching and KV cache": CAPACITY,
    "one model on several machines": NODES,
    "cluster": CLUSTER,
    "logs": LOGS,
    "sampling defaults (a request's own values win; default: the model's)": REQUEST_DEFAULTS,
}
MODEL_GROUPS = _COMMON | _RARE
SERVE_GROUPS = _COMMON | _SERVING | _RARE
SETTINGS = {each.name: each for group in SERVE_GROUPS.values() for each in group}
FLAGS = {name: setting.flag() for name, setting in SETTINGS.items()}
# All models of a server share these, so an entry of `models` cannot have them.
OF_THE_SERVER = {
    each.name
    for group in (SOURCES, BACKEND, NODES, SERVER, SEVERAL, ACCESS, CLUSTER, LOGS)
    for each in group
} - {"served-model-name", "lora-modules", "max-num-batched-tokens"} | {"max-queued-requests"}
# These fit only one model, so several cannot have them in common.
OF_ONE_MODEL = (
    *("served-model-name", "draft", "draft-kind", "chat-template"),
    *("lora", "lora-modules", "task", "pooling"),
)
