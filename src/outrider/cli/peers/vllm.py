"""Translates vLLM's flags, apart from those for speculation."""

from outrider.cli.peers import rules
from outrider.cli.peers.rules import honoured, refused, same_as, sets, without_effect
from outrider.cli.settings.flag import Fallback, NoEffect, Others, Outcome, Refusal
from outrider.cli.settings.kinds import COUNT_OR_DEFAULT, NAMES, SWITCH, TEXT, WHOLE, one_of

_OVERRIDE = "--override-generation-config."
_STRUCTURED = "--structured-outputs-config."
_POOLER = "--pooler-config."
_CONVERSIONS = {"auto": None, "none": None, "embed": "embed", "classify": "rerank"}
_SAMPLING_KEYS = ("temperature", "top-k", "top-p", "min-p", "repetition-penalty")
_TAKING_TURNS = "requests take turns in the batch, whatever their order or priority"


def _tokenizer(name: str, others: Others) -> Outcome:
    if name == others.get("--model"):
        return NoEffect(rules.ALREADY_SO)
    return Refusal("the tokenizer is always read from beside the weights, or from the GGUF file")


def _scheduling_policy(policy: str, _: Others) -> Outcome:
    return (NoEffect if policy.lower() == "fcfs" else Refusal)(_TAKING_TURNS)


def _headless(on: bool | None, others: Others) -> Outcome:
    if on and not others.get("--node-rank"):
        return Refusal("node 0 always serves HTTP; give the other nodes their --node-rank")
    return NoEffect("only node 0 serves HTTP in any case")


FLAGS = [
    sets("api-key", "$VLLM_API_KEY", TEXT, lambda key: [key], ", with one key"),
    same_as("quantization", "-q"),
    same_as("prefix-cache", "--enable-prefix-caching"),
    same_as("log-requests", "--enable-log-requests"),
    sets("log-requests", "--disable-log-requests", SWITCH, lambda off: not off, ", negated"),
    rules.batch_size("--max-num-seqs"),
    sets(
        "replicas",
        "--data-parallel-size -dp",
        WHOLE,
        lambda n: None if n == 1 else n,
        ", if above 1",
    ),
    same_as("tensor-parallel-size", "-tp"),
    honoured("--headless", SWITCH, "Implied by a `--node-rank` above 0, and needs one", _headless),
    sets("$HF_HUB_CACHE", "--download-dir", TEXT, str),
    same_as("chat-template-kwargs", "--default-chat-template-kwargs"),
    sets("$HF_TOKEN", "--hf-token -hft", TEXT, str),
    rules.section("--override-generation-config", _OVERRIDE, '{"temperature": 0.7}'),
    *(same_as(name, _OVERRIDE + name.replace("-", "_")) for name in _SAMPLING_KEYS),
    *(same_as(f"{n}-penalty", f"{_OVERRIDE}{n}_penalty") for n in ("presence", "frequency")),
    honoured(
        f"{_OVERRIDE}max_new_tokens",
        COUNT_OR_DEFAULT,
        "`--max-tokens-limit`, and the default of `--max-tokens`",
        lambda count, _: {"max-tokens-limit": count, "max-tokens": Fallback(count)},
    ),
    rules.section("--structured-outputs-config", _STRUCTURED, '{"backend": "auto"}'),
    honoured("--tokenizer", TEXT, "Must be the model itself", _tokenizer),
    honoured(
        "--runner",
        one_of("auto", "generate", "pooling"),
        "With `pooling` the model embeds or reranks, whichever it can. Most need no flag for that",
        lambda runner, _: {} if runner == "auto" else {"task": Fallback(runner)},
    ),
    honoured(
        "--convert",
        one_of(*_CONVERSIONS),
        "`embed` is `--task embed`, and `classify` is `--task rerank`",
        lambda kind, _: {"task": task} if (task := _CONVERSIONS[kind]) else {},
    ),
    rules.section("--pooler-config --override-pooler-config", _POOLER, '{"pooling_type": "MEAN"}'),
    same_as("pooling", f"{_POOLER}pooling_type {_POOLER}seq_pooling_type"),
    same_as("normalize-embeddings", f"{_POOLER}normalize {_POOLER}use_activation"),
    *without_effect(
        "--lora-modules is enough, and a batch takes any of them, of any rank",
        "--enable-lora",
        "--max-loras X",
        "--max-cpu-loras X",
        "--max-lora-rank X",
        "--lora-dtype X",
        "--fully-sharded-loras",
    ),
    *without_effect(rules.WHOLE_DEVICE, "--swap-space X", "--cpu-offload-gb X"),
    *without_effect(
        "ranks are always plain processes, as with mp; --nnodes spreads them over machines",
        "--distributed-executor-backend X",
    ),
    *without_effect(
        "size the KV cache with --kv-cache-tokens or --gpu-memory-utilization",
        "--kv-cache-memory-bytes --kv-cache-memory X",
    ),
    honoured(
        "--cudagraph-capture-sizes",
        NAMES,
        f"No effect: {rules.SELF_TUNED}",
        lambda _, __: NoEffect(rules.SELF_TUNED),
    ),
    *without_effect(
        rules.SELF_TUNED,
        "--max-cudagraph-capture-size X",
        "--num-gpu-blocks-override X",
        "--attention-backend X",
        "--moe-backend X",
        "--sparse-indexer-topk-backend X",
        "--compilation-config -cc -O X",
        "--max-seq-len-to-capture X",
        "--disable-custom-all-reduce",
        "--enable-expert-parallel -ep",
        "--enable-sleep-mode",
        "--disable-cascade-attn",
        "-O0 -O1 -O2 -O3",
        "--block-size X",
        "--num-scheduler-steps X",
        "--long-prefill-token-threshold X",
        "--api-server-count -asc X",
        "--prefix-caching-hash-algo X",
        "--enable-chunked-prefill",
        "--async-scheduling",
        "--use-v2-block-manager",
        "--disable-frontend-multiprocessing",
        "--disable-async-output-proc",
    ),
    *without_effect(
        "formats and parsers are detected from the model's files",
        "--tool-call-parser X",
        "--tool-parser-plugin X",
        "--reasoning-parser X",
        "--model-impl X",
        "--safetensors-load-strategy X",
        f"{_STRUCTURED}reasoning_parser X",
        "--enable-auto-tool-choice",
        "--enable-reasoning",
    ),
    *without_effect(
        "structured output always uses llguidance, and JSON has no free whitespace",
        f"{_STRUCTURED}backend --guided-decoding-backend X",
        f"{_STRUCTURED}disable_fallback",
        f"{_STRUCTURED}disable_any_whitespace",
    ),
    *without_effect("a model's own code is never run", "--code-revision X", "--trust-remote-code"),
    *without_effect(
        rules.OWN_LOGS,
        "--uvicorn-log-level X",
        "--max-log-len X",
        "--otlp-traces-endpoint X",
        "--disable-access-log-for-endpoints X",
        "--disable-log-stats",
        "--disable-uvicorn-access-log",
        "--enable-log-outputs",
        "--enable-logging-iteration-details",
    ),
    *without_effect(
        "routes and response fields are not configurable",
        "--root-path X",
        "--max-logprobs X",
        "--allowed-methods X",
        "--allowed-headers X",
        "--per-request-spec-decode-metrics X",
        "--enable-prompt-tokens-details",
        "--enable-request-id-headers",
        "--disable-fastapi-docs",
        "--enable-server-load-tracking",
    ),
    *without_effect(
        rules.TEXT_ONLY,
        "--limit-mm-per-prompt X",
        "--mm-processor-kwargs X",
        "--language-model-only",
        "--skip-mm-profiling",
    ),
    *refused(rules.ONE_SPLIT, "--pipeline-parallel-size -pp X", unless=["1"]),
    *refused(rules.ONE_SPLIT, "--kv-transfer-config X"),
    *refused(
        "download that revision, and give its folder",
        "--revision X",
        "--tokenizer-revision X",
        unless=["main"],
    ),
    *refused(
        "the format is detected from the files",
        "--load-format X",
        unless=["auto", "safetensors", "gguf"],
    ),
    *refused(
        "Hugging Face's files and chat templates are always used",
        "--tokenizer-mode X",
        "--config-format X",
        unless=["auto", "hf", "slow"],
    ),
    *refused(
        "a template gets each message's content as one string",
        "--chat-template-content-format X",
        unless=["auto", "string"],
    ),
    *refused(
        "write additionalProperties: false in each schema",
        f"{_STRUCTURED}disable_additional_properties",
    ),
    *refused(
        "structured output always begins where reasoning ends", f"{_STRUCTURED}enable_in_reasoning"
    ),
    *refused(rules.AS_PUBLISHED, "--hf-overrides X", "--rope-theta X", unless=["{}", "none"]),
    # In llama.cpp, `none` turns the model's own scaling off.
    *refused(rules.AS_PUBLISHED, "--rope-scaling X", unless=["{}"]),
    *refused(
        "no request can make the server open a file; name each adapter in --lora-modules",
        "$VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    *refused("an adapter always applies whole", "--lora-target-modules X"),
    honoured(
        "--scheduling-policy",
        TEXT,
        f"`fcfs` has no effect, and others are refused: {_TAKING_TURNS}",
        _scheduling_policy,
    ),
    *refused(rules.USE_A_PROXY, "--ssl-ca-certs X", "--middleware X"),
    *refused(rules.USE_A_PROXY, "--ssl-cert-reqs X", unless=["0"]),
]
