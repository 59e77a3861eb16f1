"""Our own settings. Each is a flag, a key of the config file and an OUTRIDER_ variable."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, get_args

from outrider.api.config import BackendName, Config, DraftKind, Quantization, SpeculationMode
from outrider.api.controls import CodeMode, DraftLengths, PlannerControls
from outrider.cli.settings import kinds
from outrider.cli.settings.flag import Flag, NoEffect, Others, Outcome, Refusal, Translation
from outrider.cli.settings.kinds import (
    COUNT_OR_DEFAULT,
    NUMBER,
    SWITCH,
    TABLE,
    TEXT,
    WHOLE,
    ValueKind,
)
from outrider.server.settings import ServerSettings

VARIABLE_PREFIX = "OUTRIDER_"
_DEFAULTS: dict[str, Any] = {"log_format": "text"} | {
    each.name: getattr(kind, each.name, None)
    for kind in (Config, PlannerControls, ServerSettings)
    for each in fields(kind)
}


@dataclass(frozen=True)
class Setting:
    """`stored_as` is its field in `Config` and the like, if that has another name.

    Without `translate`, its value is taken as it is.
    """

    name: str
    kind: ValueKind
    metavar: str | None
    help: str
    stored_as: str | None = None
    translate: Translation | None = None

    @property
    def field(self) -> str:
        return self.stored_as or self.name.replace("-", "_")

    @property
    def default(self) -> Any:
        return _DEFAULTS.get(self.field)

    def flag(self) -> Flag:
        variable = f"${VARIABLE_PREFIX}{self.name.upper().replace('-', '_')}"
        return Flag(
            spellings=(f"--{self.name}", variable),
            kind=self.kind,
            meaning=self.help,
            translate=self.translate or (lambda value, _: {self.name: value}),
            secret=self.kind is kinds.KEYS,
        )


def _device(names: str, _: Others) -> Outcome:
    """vLLM and llama.cpp have this flag too, and the second takes a list."""
    name = names.partition(",")[0].strip().lower()
    if re.fullmatch(r"(vulkan|rocm|sycl|metal|mtl)\d*", name):
        return NoEffect("only CUDA's GPUs are used")
    if name == "none":
        return {"backend": "cpu"}
    return {"device": None if name == "auto" else re.sub(r"^cuda(?=\d)", "cuda:", name)}


def _chat_template(given: str, _: Others) -> Outcome:
    """llama.cpp takes the names of its built-in templates here, such as `chatml`."""
    if re.fullmatch(r"[\w-]{1,40}(\.\d+)?", given) and not Path(given).exists():
        return Refusal(
            f"there is no file {given!r}, and no template is built in; "
            "leave it out to use the model's own, or give a Jinja file"
        )
    return {"chat-template": given}


def _generation_config(mode: str, _: Others) -> Outcome:
    """vLLM has this flag too. There `vllm` stands for none, and a folder may be named."""
    if mode.lower() not in ("auto", "none", "vllm"):
        return Refusal("it takes auto or none; give other values as flags, such as --temperature")
    return {"generation-config": "auto" if mode.lower() == "auto" else "none"}


def _choice(name: str, choices: object, help: str, stored_as: str | None = None) -> Setting:
    words = get_args(choices) if not isinstance(choices, tuple) else choices
    return Setting(name, kinds.one_of(*words), f"{{{','.join(words)}}}", help, stored_as)


def _switch(name: str, help: str) -> Setting:
    return Setting(name, SWITCH, None, help)


SOURCES = (
    Setting("config", TEXT, "FILE", "a YAML or JSON file whose keys are these flags' names"),
    _switch("dry-run", "print the settings and where each came from, and do nothing else"),
)

MODEL = (
    Setting("model", TEXT, "MODEL", "the same as MODEL"),
    _choice(
        "quantization",
        Quantization,
        "what float weights become (default: q8_0; a GGUF file runs as stored)",
    ),
    Setting(
        "max-model-len",
        COUNT_OR_DEFAULT,
        "N",
        "the longest prompt plus reply, in tokens (default: the longest that fits)",
    ),
    Setting(
        "chat-template",
        TEXT,
        "FILE",
        "a Jinja template in place of the model's own",
        translate=_chat_template,
    ),
    Setting(
        "generation-config",
        TEXT,
        "{auto,none}",
        "apply the model's own sampling settings (auto, the default), or set them aside",
        translate=_generation_config,
    ),
    _switch("prefix-cache", "compute every prompt in full, even if it begins like an earlier one"),
)

SPECULATION = (
    Setting(
        "draft",
        TEXT,
        "MODEL",
        "a smaller model with the same vocabulary, or an EAGLE-3, DFlash or DFlash2 head; "
        "auto picks a known model, and none leaves out a model's own MTP layer",
    ),
    _choice("draft-kind", DraftKind, "refuse to start unless the draft is of this kind"),
    _choice(
        "speculation",
        SpeculationMode,
        "verify the drafts that pay (auto, the default), all of them (fixed) or none (off)",
    ),
    Setting(
        "max-draft-tokens",
        WHOLE,
        "N",
        "the most drafts for a request in one step "
        "(default: 15; when fixed, a head's own number or else 4)",
    ),
    _switch("lookup", "do not draft by copying from earlier text"),
    _switch("reply-memory", "do not draft by copying from earlier replies"),
    Setting(
        "drafter", kinds.TEXTS, "MODULE:CLASS", "a drafter of your own; may be repeated", "drafters"
    ),
    _switch("strict-drafters", "fail a request when a drafter fails"),
)

BACKEND = (
    _choice(
        "backend",
        BackendName,
        "our own CPU kernels, or PyTorch and Triton (default: torch if there is a GPU for it)",
    ),
    Setting(
        "device", TEXT, "NAME", "cpu, cuda or like cuda:1; implies the back end", translate=_device
    ),
    Setting("threads", COUNT_OR_DEFAULT, "N", "for the CPU (default: the cores that it may use)"),
    Setting(
        "instruction-set",
        TEXT,
        "NAME",
        "avx512-vnni, avx-vnni, avx2, neon-dotprod or portable; implies --backend cpu "
        "(default: the fastest that runs here, apart from the untested avx-vnni)",
    ),
    Setting(
        "dtype",
        kinds.FLOAT_TYPE,
        "TYPE",
        "bfloat16 (a GPU's default), float16, or float32, which on the CPU is --quantization none",
    ),
    Setting(
        "gpu-memory-utilization",
        NUMBER,
        "X",
        f"the share of the GPU's memory to take (default: {Config.gpu_memory_utilization})",
    ),
)

CONTROLS = (
    Setting("step-costs", TABLE, "TABLE", "rows:ms in place of measuring, like 2:29.7,3:33.1"),
    Setting(
        "expert-costs",
        TABLE,
        "BASE,E,U",
        "starting ms for a step, for each expert touched and for each row, like 27,0.6,0.5",
    ),
    Setting(
        "draft-schedule",
        TABLE,
        "RANGES",
        "the most drafts by batch size, like 1:7,2-4:5 or [[1,1,7],[2,4,5]]",
        "schedule",
    ),
    _choice(
        "draft-lengths",
        DraftLengths,
        "a length for each request (the default), or one for the batch",
        "lengths",
    ),
    _choice(
        "code-mode",
        CodeMode,
        "separate rates for code: by request (the default), when the batch agrees, or never",
    ),
    Setting("min-survival", NUMBER, "X", "never verify a draft less likely than X"),
    Setting(
        "explore-every",
        WHOLE,
        "N",
        "leave every Nth step uncut, or none for 0 (default: about 1%% of the time)",
    ),
    Setting("length-file", TEXT, "FILE", "may say 'force N', and change at any time"),
    Setting("cut-file", TEXT, "FILE", "may say 'tau X' or 'live N', and change at any time"),
    Setting("plan-log", TEXT, "FILE", "append predictions and outcomes as JSON lines", "log_file"),
)

SERVER = (
    Setting(
        "served-model-name",
        kinds.NAMES,
        "NAME",
        "what replies, /v1/models and metrics call the model (default: MODEL)",
        "served_model_names",
    ),
    Setting("host", TEXT, "HOST", f"default: {ServerSettings.host}"),
    Setting("port", WHOLE, "PORT", f"default: {ServerSettings.port}"),
    _switch("page", "do not serve the page at /, with its chat, race and charts"),
    Setting(
        "shutdown-timeout",
        WHOLE,
        "SECONDS",
        f"how long replies get after SIGTERM (default: {ServerSettings.shutdown_timeout})",
    ),
)

ACCESS = (
    Setting(
        "api-key",
        kinds.KEYS,
        "KEY",
        "require this key; each of several has its own caches",
        "api_keys",
    ),
    Setting(
        "allowed-origins",
        kinds.ORIGINS,
        "ORIGINS",
        "let pages from these call the server, like https://a.example,https://b.example or *",
    ),
    _switch("allow-credentials", "let those pages send cookies"),
    Setting("ssl-certfile", TEXT, "FILE", "serve HTTPS with this PEM certificate"),
    Setting("ssl-keyfile", TEXT, "FILE", "its key, unless that is in the same file"),
)

CAPACITY = (
    Setting(
        "max-running-requests",
        WHOLE,
        "N",
        f"the most replies in one batch (default: {Config.max_running_requests})",
    ),
    Setting(
        "max-queued-requests",
        WHOLE,
        "N",
        "the replies that may wait beyond those, before a 429 "
        f"(default: {ServerSettings.max_queued_requests})",
    ),
    Setting(
        "kv-cache-tokens",
        COUNT_OR_DEFAULT,
        "N",
        "the size of the pool of keys and values (default: from the memory limit)",
    ),
    Setting(
        "max-tokens-limit",
        COUNT_OR_DEFAULT,
        "N",
        "end every reply after N tokens, even if its request asks for more",
    ),
    Setting("replicas", WHOLE, "N", "run N replicas on Ray Serve, behind this one endpoint"),
    Setting("ray-address", TEXT, "ADDRESS", "the Ray cluster for them (default: a new local one)"),
)

LOGS = (
    _choice("log-format", ("text", "json"), "default: text"),
    _switch("log-requests", "log a line for each request, without its text"),
    _switch("log-prompts", "the same, with its prompt"),
)

REQUEST_DEFAULTS = (
    Setting("max-tokens", COUNT_OR_DEFAULT, "N", "the longest reply"),
    Setting("temperature", NUMBER, "T", "0 is greedy"),
    Setting("top-k", WHOLE, "K", "sample from the K likeliest tokens"),
    Setting("top-p", NUMBER, "P", "sample from the likeliest tokens that add up to P"),
    Setting("min-p", NUMBER, "P", "drop tokens below P times the likeliest"),
    Setting("repetition-penalty", NUMBER, "X", "above 1 discourages repeats"),
    Setting("presence-penalty", NUMBER, "X", "above 0 discourages tokens that the reply holds"),
    Setting("frequency-penalty", NUMBER, "X", "the same, for each time that it holds them"),
)

# By their titles in --help, in its order.
_COMMON = {"speculation, which is on by default": SPECULATION, "model": MODEL, "hardware": BACKEND}
_RARE = {
    "planner controls, none of which is needed": CONTROLS,
    f"other sources, beside {VARIABLE_PREFIX}* variables": SOURCES,
}
_SERVING = {
    "server": SERVER,
    "access": ACCESS,
    "capacity": CAPACITY,
    "logs": LOGS,
    "for requests that do not say (default: the model's own)": REQUEST_DEFAULTS,
}
MODEL_GROUPS = _COMMON | _RARE
SERVE_GROUPS = _COMMON | _SERVING | _RARE
SETTINGS = {each.name: each for group in SERVE_GROUPS.values() for each in group}
FLAGS = {name: setting.flag() for name, setting in SETTINGS.items()}
