"""Translates the flags and variables of llama.cpp's server, apart from those for sampling."""

from outrider.backends.gpus import visible_gpus
from outrider.cli.peers import rules
from outrider.cli.peers.llama_cpp_sampling import DEFAULTS
from outrider.cli.peers.rules import honoured, refused, same_as, sets, without_effect
from outrider.cli.settings.flag import (
    Fallback,
    More,
    NoEffect,
    OfTheDraft,
    Others,
    Outcome,
    Refusal,
)
from outrider.cli.settings.key_file import read_key_file
from outrider.cli.settings.kinds import (
    ANYTHING,
    COUNT_OR_DEFAULT,
    NAMES,
    SWITCH,
    TEXT,
    TEXTS,
    WHOLE,
)
from outrider.cli.settings.own import QUANTIZED_KV

_MODEL, _HUB_MODEL = "-m $LLAMA_ARG_MODEL", "--hf-repo -hf -hfr $LLAMA_ARG_HF_REPO"
MODEL_SPELLINGS = f"{_MODEL} {_HUB_MODEL}".split()
PORT = 8080

_DRAFT, _HUB_DRAFT, _HUB_FILE = "--spec-draft-model", "--spec-draft-hf", "--hf-file"
_KEY_TYPE, _VALUE_TYPE = "--cache-type-k", "--cache-type-v"
_DRAFT_KINDS = {
    "draft-simple": "model",
    "draft-eagle3": "eagle3",
    "draft-dflash": "dflash",
    "draft-dflash2": "dflash",
    "draft-mtp": "mtp",
}


def _local_model(path: str, others: Others) -> Outcome:
    if "--hf-repo" in others:
        return NoEffect("downloads go to the Hugging Face cache")
    return {"model": path} | DEFAULTS


def _hub_model(repository: str, others: Others) -> Outcome:
    file = others.get(_HUB_FILE)
    model = f"{repository.partition(':')[0]}:{file}" if file else repository
    return {"model": model} | DEFAULTS


def _spec_types(types: list[str], others: Others) -> Outcome:
    if types == ["none"]:
        if _DRAFT in others or _HUB_DRAFT in others:
            return NoEffect("naming a draft model turns speculation on")
        return {"speculation": OfTheDraft("off")}
    drafts = [each for each in types if each != "none" and not each.startswith("ngram")]
    if unknown := [each for each in drafts if each not in _DRAFT_KINDS]:
        return Refusal(f"{unknown[0]!r} is not among ngram-*, {', '.join(_DRAFT_KINDS)}")
    if not drafts:
        return {"draft": Fallback("none")}
    return {"draft-kind": OfTheDraft(_DRAFT_KINDS[drafts[0]])} if len(drafts) == 1 else {}


def _gpu_layers(count: object, _: Others) -> Outcome:
    return {"backend": "cpu"} if str(count) == "0" else NoEffect(rules.WHOLE_DEVICE)


def _main_gpu(index: int, _: Others) -> Outcome:
    if index <= 0:
        return NoEffect("the first GPU is the default")
    if not visible_gpus():  # llama.cpp then uses the CPU too.
        return NoEffect("there is no GPU")
    return {"device": Fallback(f"cuda:{index}")}


def _cache_types(_: str, others: Others) -> Outcome:
    """Quantize the KV cache only if both halves ask for it, so neither is coarser than asked."""
    if all(QUANTIZED_KV.fullmatch(others.get(half, "")) for half in (_KEY_TYPE, _VALUE_TYPE)):
        return {"kv-cache-dtype": "int8"}
    return NoEffect("keys and values share one type, which is int8 if -ctk and -ctv are both q8_0")


def _embedding_norm(norm: int, _: Others) -> Outcome:
    if norm not in (-1, 2):
        return Refusal("a vector is left as it is (-1), or gets a Euclidean length of 1 (2)")
    return {"normalize-embeddings": norm == 2}


def _key_files(names: list[str], _: Others) -> Outcome:
    return {"api-key": More([key for name in names for key in read_key_file(name)])}


FLAGS = [
    honoured(_MODEL, TEXT, "`--model`, unless `-hf` is given", _local_model),
    honoured(_HUB_MODEL, TEXT, "`--model`", _hub_model),
    honoured(f"{_HUB_FILE} -hff $LLAMA_ARG_HF_FILE", TEXT, "The file of `-hf`", lambda _, __: {}),
    same_as(
        "draft", f"{_DRAFT} -md --model-draft $LLAMA_ARG_SPEC_DRAFT_MODEL $LLAMA_ARG_MODEL_DRAFT"
    ),
    same_as(
        "draft",
        f"{_HUB_DRAFT} -hfd -hfrd --hf-repo-draft "
        "$LLAMA_ARG_SPEC_DRAFT_HF_REPO $LLAMA_ARG_HFD_REPO",
    ),
    rules.draft_length(
        "--spec-draft-n-max --draft-max --draft-n $LLAMA_ARG_SPEC_DRAFT_N_MAX $LLAMA_ARG_DRAFT_MAX"
    ),
    honoured(
        "--spec-type $LLAMA_ARG_SPEC_TYPE",
        NAMES._replace(words="one"),
        "A `draft-*` type is a `--draft-kind`, and n-gram lookup stands for every `ngram-*`. "
        "`none` without a draft is `--speculation off`",
        _spec_types,
    ),
    sets(
        "kv-cache-tokens",
        "--ctx-size -c $LLAMA_ARG_CTX_SIZE",
        COUNT_OR_DEFAULT,
        lambda tokens: tokens or None,
        ": one KV cache that all requests share, and any one may fill",
    ),
    same_as("max-model-len", "--kv-unified-per-slot $LLAMA_ARG_KV_UNIFIED_PER_SLOT"),
    sets("threads", "-t $LLAMA_ARG_THREADS", COUNT_OR_DEFAULT, lambda count: count or None),
    honoured(
        "--n-gpu-layers --gpu-layers -ngl $LLAMA_ARG_N_GPU_LAYERS",
        ANYTHING,
        f"0 is `--backend cpu`. Others have no effect: {rules.WHOLE_DEVICE}",
        _gpu_layers,
    ),
    same_as(
        "device",
        "-dev $LLAMA_ARG_DEVICE",
        ": `CUDA1` is `cuda:1`, and `none` is `--backend cpu`. Of a list, the first is taken",
    ),
    honoured(
        "--main-gpu -mg $LLAMA_ARG_MAIN_GPU",
        WHOLE,
        "`--device cuda:N`, unless N is 0, a device is named or there is no GPU",
        _main_gpu,
    ),
    *(
        honoured(
            spellings,
            TEXT,
            "`--kv-cache-dtype int8` if both are `q8_0` or smaller. Otherwise they have no effect",
            _cache_types,
        )
        for spellings in (
            f"{_KEY_TYPE} -ctk $LLAMA_ARG_CACHE_TYPE_K",
            f"{_VALUE_TYPE} -ctv $LLAMA_ARG_CACHE_TYPE_V",
        )
    ),
    same_as("max-num-batched-tokens", "--ubatch-size -ub $LLAMA_ARG_UBATCH"),
    rules.batch_size("--parallel -np $LLAMA_ARG_N_PARALLEL"),
    same_as("served-model-name", "--alias -a $LLAMA_ARG_ALIAS"),
    same_as("host", "$LLAMA_ARG_HOST"),
    same_as("port", "$LLAMA_ARG_PORT"),
    same_as(
        "page", "--ui --webui $LLAMA_ARG_UI $LLAMA_ARG_WEBUI", ", so `--no-webui` is `--no-page`"
    ),
    same_as("api-key", "$LLAMA_API_KEY $LLAMA_ARG_API_KEY"),
    honoured(
        "--api-key-file $LLAMA_ARG_API_KEY_FILE",
        TEXTS,
        "An `--api-key` on each line, where ` #` begins a comment. It may be repeated",
        _key_files,
        secret=True,
    ),
    same_as("ssl-keyfile", "--ssl-key-file $LLAMA_ARG_SSL_KEY_FILE"),
    same_as("ssl-certfile", "--ssl-cert-file $LLAMA_ARG_SSL_CERT_FILE"),
    same_as("allowed-origins", "--cors-origins $LLAMA_ARG_CORS_ORIGINS"),
    same_as("allow-credentials", "--cors-credentials $LLAMA_ARG_CORS_CREDENTIALS"),
    same_as(
        "chat-template",
        "--chat-template-file $LLAMA_ARG_CHAT_TEMPLATE_FILE $LLAMA_ARG_CHAT_TEMPLATE",
    ),
    same_as("chat-template-kwargs", "$LLAMA_ARG_CHAT_TEMPLATE_KWARGS $LLAMA_CHAT_TEMPLATE_KWARGS"),
    same_as("reasoning-budget", "$LLAMA_ARG_THINK_BUDGET"),
    honoured(
        "--reasoning -rea $LLAMA_ARG_REASONING",
        SWITCH._replace(words="one"),
        "`enable_thinking` in `--chat-template-kwargs`",
        lambda is_on, _: {"enable-thinking": is_on},
    ),
    honoured(
        "--reasoning-effort $LLAMA_ARG_REASONING_EFFORT",
        TEXT,
        "The default of `reasoning_effort`",
        lambda level, _: {"reasoning-effort": None if level in ("auto", "default") else level},
    ),
    same_as("prefix-cache", "--cache-prompt $LLAMA_ARG_CACHE_PROMPT"),
    sets("$HF_HUB_OFFLINE", "--offline $LLAMA_OFFLINE $LLAMA_ARG_OFFLINE", SWITCH, {True: "1"}.get),
    sets("log-format", "--log-jsonl $LLAMA_ARG_LOG_JSONL", SWITCH, {True: "json"}.get, ": `json`"),
    same_as("models-dir", "$LLAMA_ARG_MODELS_DIR"),
    same_as("max-loaded-models", "--models-max $LLAMA_ARG_MODELS_MAX"),
    same_as("keep-alive", "--sleep-idle-seconds"),
    same_as("lora", "--lora-scaled", ", which also takes `FILE:SCALE`"),
    honoured(
        "--lora-init-without-apply",
        SWITCH,
        "Every `--lora` gets a scale of 0, until a request gives another",
        lambda is_on, _: {"lora-init-without-apply": is_on},
    ),
    honoured(
        "--embedding --embeddings $LLAMA_ARG_EMBEDDINGS",
        SWITCH,
        "The model embeds or reranks, whichever it can. Most need no flag for that",
        lambda is_on, _: {"task": Fallback("pooling")} if is_on else {},
    ),
    honoured(
        "--rerank --reranking $LLAMA_ARG_RERANKING",
        SWITCH,
        "`--task rerank`",
        lambda is_on, _: {"task": "rerank"} if is_on else {},
    ),
    same_as(
        "pooling", "$LLAMA_ARG_POOLING", ", where `rank` is `--task rerank`. `none` is refused"
    ),
    honoured(
        "--embd-normalize",
        WHOLE,
        "2 is `--normalize-embeddings`, and -1 its negation. Other norms are refused",
        _embedding_norm,
    ),
    *without_effect(
        "--memory-limit sets the memory that models share",
        "--models-memory-margin $LLAMA_ARG_MODELS_MEMORY_MARGIN X",
    ),
    *without_effect(
        rules.PLANNED,
        (
            "--spec-draft-n-min --draft-min --draft-n-min "
            "$LLAMA_ARG_SPEC_DRAFT_N_MIN $LLAMA_ARG_DRAFT_MIN X"
        ),
        "--spec-draft-p-min --draft-p-min $LLAMA_ARG_SPEC_DRAFT_P_MIN $LLAMA_ARG_DRAFT_P_MIN X",
        "--spec-draft-p-split --draft-p-split X",
        "--spec-draft-sampling X",
    ),
    *without_effect(
        "n-gram lookup is on by default, and tries every n-gram size",
        *(
            f"--spec-ngram-{kind}{limit} X"
            for kind in ("", "simple-", "map-k-", "map-k4v-")
            for limit in ("size-n", "size-m", "min-hits")
        ),
        *(f"--spec-ngram-mod-n-{limit} X" for limit in ("match", "min", "max")),
        "--lookup-cache-static -lcs X",
        "--lookup-cache-dynamic -lcd X",
        "--spec-default",
    ),
    *without_effect(
        rules.WHOLE_DEVICE,
        (
            "--spec-draft-ngl -ngld --gpu-layers-draft --n-gpu-layers-draft "
            "$LLAMA_ARG_N_GPU_LAYERS_DRAFT X"
        ),
        "--spec-draft-device -devd --device-draft X",
        "--override-tensor -ot X",
        "--n-cpu-moe -ncmoe $LLAMA_ARG_N_CPU_MOE X",
        "--fit-target -fitt X",
        "--fit-ctx -fitc X",
        "--cpu-moe -cmoe $LLAMA_ARG_CPU_MOE",
        "--kv-offload -kvo -nkvo",
        "--op-offload",
        "--fit -fit $LLAMA_ARG_FIT",
        "--no-host",
        "--backend-sampling -bs",
    ),
    *without_effect(
        "--tensor-parallel-size splits a model across GPUs, in equal shares",
        "--split-mode -sm $LLAMA_ARG_SPLIT_MODE X",
        "--tensor-split -ts $LLAMA_ARG_TENSOR_SPLIT X",
    ),
    *without_effect(
        rules.SELF_TUNED,
        "--batch-size -b $LLAMA_ARG_BATCH X",
        "--threads-batch -tb X",
        "--spec-draft-threads -td --threads-draft X",
        "--threads-batch-draft -tbd X",
        "--threads-http $LLAMA_ARG_THREADS_HTTP X",
        "--ctx-size-draft -cd X",
        "--spec-draft-n-ubatch X",
        "--poll X",
        "--prio X",
        "--load-mode -lm X",
        "--defrag-thold -dt X",
        "--cache-ram -cram $LLAMA_ARG_CACHE_RAM X",
        "--cache-reuse $LLAMA_ARG_CACHE_REUSE X",
        "--ctx-checkpoints -ctxcp --swa-checkpoints X",
        "--slot-prompt-similarity -sps X",
        "--timeout -to $LLAMA_ARG_TIMEOUT X",
        "--flash-attn -fa $LLAMA_ARG_FLASH_ATTN",
        "--mlock $LLAMA_ARG_MLOCK",
        "--mmap $LLAMA_ARG_MMAP",
        "--repack -nr",
        "--warmup",
        "--swa-full",
        "--check-tensors",
        "--cont-batching -cb -nocb $LLAMA_ARG_CONT_BATCHING",
        "--kv-unified -kvu -no-kvu",
    ),
    *without_effect(
        "use taskset or numactl",
        "--cpu-mask -C X",
        "--cpu-range -Cr X",
        "--cpu-strict X",
        "--numa $LLAMA_ARG_NUMA X",
    ),
    *without_effect(
        "a draft's KV cache has the type of the model's",
        "--spec-draft-type-k -ctkd --cache-type-k-draft X",
        "--spec-draft-type-v -ctvd --cache-type-v-draft X",
    ),
    *without_effect(
        "/metrics and /slots are always on, and hold no text",
        "--metrics $LLAMA_ARG_ENDPOINT_METRICS",
        "--slots $LLAMA_ARG_ENDPOINT_SLOTS",
    ),
    *without_effect(
        "Outrider has its own web UI",
        "--path $LLAMA_ARG_STATIC_PATH X",
        "--ui-config --webui-config $LLAMA_ARG_WEBUI_CONFIG X",
        "--ui-config-file --webui-config-file $LLAMA_ARG_WEBUI_CONFIG_FILE X",
        "--ui-mcp-proxy --webui-mcp-proxy $LLAMA_ARG_UI_MCP_PROXY $LLAMA_ARG_WEBUI_MCP_PROXY",
    ),
    *without_effect("it is only for --context-shift", "--keep X"),
    *without_effect(
        rules.OWN_LOGS,
        "--log-file $LLAMA_ARG_LOG_FILE X",
        "--verbosity -lv --log-verbosity X",
        "--verbose -v --log-verbose",
        "--log-disable",
        "--log-colors",
        "--log-prefix",
        "--log-timestamps",
        "--perf",
    ),
    *refused(
        "the context is never shifted: a reply ends when the context is full",
        "--context-shift $LLAMA_ARG_CONTEXT_SHIFT",
    ),
    *refused(
        "reasoning is always returned separately, in reasoning_content",
        "--reasoning-format $LLAMA_ARG_THINK X",
        unless=["auto", "deepseek"],
    ),
    *refused(
        "reasoning and tool calls are always parsed; /completion gives raw text",
        "--skip-chat-parsing $LLAMA_ARG_SKIP_CHAT_PARSING",
    ),
    *refused("chats always use a Jinja template", "--jinja $LLAMA_ARG_JINJA", unless=["on"]),
    *refused(
        "send continue_final_message with such a request",
        "--prefill-assistant $LLAMA_ARG_PREFILL_ASSISTANT",
    ),
    *refused("the prefix always comes before the suffix", "--spm-infill"),
    *refused("the server runs no tools of its own", "--tools $LLAMA_ARG_TOOLS X"),
    *refused(rules.LOSSY, "--spec-synth-len X", "--spec-synth-rates X"),
    *refused(rules.ONE_SPLIT, "--rpc $LLAMA_ARG_RPC X"),
    *refused(
        "download the file, and give its path",
        "--model-url -mu $LLAMA_ARG_MODEL_URL X",
        "--docker-repo -dr $LLAMA_ARG_DOCKER_REPO X",
    ),
    *refused(
        "give each model's settings under `models` in a --config file",
        "--models-preset $LLAMA_ARG_MODELS_PRESET X",
    ),
    *refused(
        "a model always loads when a request names it",
        "--models-autoload $LLAMA_ARG_MODELS_AUTOLOAD",
        unless=["on"],
    ),
    *refused(
        rules.AS_PUBLISHED,
        "--override-kv X",
        "$LLAMA_ARG_ROPE_SCALING_TYPE X",
        "--rope-scale $LLAMA_ARG_ROPE_SCALE X",
        "--rope-freq-base $LLAMA_ARG_ROPE_FREQ_BASE X",
        "--rope-freq-scale $LLAMA_ARG_ROPE_FREQ_SCALE X",
        "--yarn-orig-ctx $LLAMA_ARG_YARN_ORIG_CTX X",
        unless=["0"],
    ),
    *refused(
        rules.AS_PUBLISHED,
        *(
            f"--yarn-{name} $LLAMA_ARG_YARN_{name.upper().replace('-', '_')} X"
            for name in ("ext-factor", "attn-factor", "beta-slow", "beta-fast")
        ),
        unless=["-1"],
    ),
    *refused(
        "control vectors are not supported", "--control-vector X", "--control-vector-scaled X"
    ),
    *refused(
        rules.TEXT_ONLY,
        "--mmproj -mm $LLAMA_ARG_MMPROJ X",
        "--mmproj-url -mmu $LLAMA_ARG_MMPROJ_URL X",
    ),
    *without_effect(rules.TEXT_ONLY, "--no-mmproj --mmproj-auto", "--mmproj-offload"),
    *refused(
        "the text that ends over-budget reasoning is fixed",
        "--reasoning-budget-message $LLAMA_ARG_THINK_BUDGET_MESSAGE X",
    ),
    *refused(rules.USE_A_PROXY, "--api-prefix $LLAMA_ARG_API_PREFIX X"),
    *refused(
        "a server's state cannot be changed or saved over HTTP",
        "--slot-save-path X",
        "--props $LLAMA_ARG_ENDPOINT_PROPS",
    ),
]
