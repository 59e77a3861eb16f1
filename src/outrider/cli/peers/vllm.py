"""vLLM's flags, apart from those for speculation."""

from outrider.cli.peers import rules
from outrider.cli.peers.rules import honoured, refused, same_as, without_effect
from outrider.cli.settings.flag import Fallback, Flag, NoEffect, Others, Outcome, Refusal
from outrider.cli.settings.kinds import COUNT_OR_DEFAULT, SWITCH, TEXT, WHOLE

_OVERRIDE = "--override-generation-config."
_STRUCTURED = "--structured-outputs-config."
_SAMPLING_KEYS = ("temperature", "top-k", "top-p", "min-p", "repetition-penalty")


def _tokenizer(name: str, others: Others) -> Outcome:
    if name == others.get("--model"):
        return NoEffect("that is so already")
    return Refusal("the tokenizer must lie beside the weights, or in the GGUF file")


FLAGS: list[Flag] = [
    honoured("$VLLM_API_KEY", TEXT, "One `--api-key`", lambda key, _: {"api-key": [key]}, True),
    same_as("quantization", "-q"),
    same_as("prefix-cache", "--enable-prefix-caching"),
    same_as("log-requests", "--enable-log-requests"),
    honoured(
        "--disable-log-requests",
        SWITCH,
        "`--no-log-requests`",
        lambda off, _: {"log-requests": not off},
    ),
    rules.batch_size("--max-num-seqs"),
    honoured(
        "--data-parallel-size -dp",
        WHOLE,
        "`--replicas`, if above 1",
        lambda count, _: {"replicas": count if count != 1 else None},
    ),
    honoured("--download-dir", TEXT, "Sets `HF_HUB_CACHE`", lambda at, _: {"$HF_HUB_CACHE": at}),
    honoured(
        "--hf-token -hft", TEXT, "Sets `HF_TOKEN`", lambda key, _: {"$HF_TOKEN": key}, secret=True
    ),
    rules.section("--override-generation-config", _OVERRIDE),
    *(same_as(name, _OVERRIDE + name.replace("-", "_")) for name in _SAMPLING_KEYS),
    *(same_as(f"{n}-penalty", f"{_OVERRIDE}{n}_penalty") for n in ("presence", "frequency")),
    honoured(
        f"{_OVERRIDE}max_new_tokens",
        COUNT_OR_DEFAULT,
        "`--max-tokens-limit`, and the default of `--max-tokens`",
        lambda count, _: {"max-tokens-limit": count, "max-tokens": Fallback(count)},
    ),
    rules.section("--structured-outputs-config", _STRUCTURED),
    honoured("--tokenizer", TEXT, "Must be the model itself", _tokenizer),
    *without_effect(
        rules.WHOLE_DEVICE,
        values=[
            "--swap-space",
            "--cpu-offload-gb",
            "--max-cudagraph-capture-size",
            "--num-gpu-blocks-override",
            "--kv-cache-memory-bytes",
            "--attention-backend",
            "--moe-backend",
            "--compilation-config -cc -O",
            "--max-seq-len-to-capture",
            "--distributed-executor-backend",
        ],
        switches=[
            "--enforce-eager",
            "--disable-custom-all-reduce",
            "--enable-expert-parallel -ep",
            "--enable-sleep-mode",
            "--disable-cascade-attn",
            "-O0 -O1 -O2 -O3",
        ],
    ),
    *without_effect(
        rules.SELF_TUNED,
        values=[
            "--max-num-batched-tokens",
            "--block-size",
            "--num-scheduler-steps",
            "--long-prefill-token-threshold",
            "--api-server-count -asc",
            "--prefix-caching-hash-algo",
        ],
        switches=[
            "--enable-chunked-prefill",
            "--async-scheduling",
            "--use-v2-block-manager",
            "--disable-frontend-multiprocessing",
            "--disable-async-output-proc",
        ],
    ),
    *without_effect("keys and values follow the weights' type", values=["--kv-cache-dtype"]),
    *without_effect(
        "the formats are read from the model's files",
        values=[
            "--tool-call-parser",
            "--reasoning-parser",
            "--model-impl",
            "--safetensors-load-strategy",
            f"{_STRUCTURED}reasoning_parser",
        ],
        switches=["--enable-auto-tool-choice", "--enable-reasoning"],
    ),
    *without_effect(
        "one library enforces all grammars, and JSON has no free whitespace",
        values=[f"{_STRUCTURED}backend --guided-decoding-backend"],
        switches=[f"{_STRUCTURED}disable_fallback", f"{_STRUCTURED}disable_any_whitespace"],
    ),
    *without_effect(
        "a model's own code is never run",
        values=["--code-revision"],
        switches=["--trust-remote-code"],
    ),
    *without_effect(
        rules.OWN_LOGS,
        values=[
            "--uvicorn-log-level",
            "--max-log-len",
            "--otlp-traces-endpoint",
            "--disable-access-log-for-endpoints",
        ],
        switches=["--disable-log-stats", "--disable-uvicorn-access-log", "--enable-log-outputs"],
    ),
    *without_effect(
        "replies and routes are always the same",
        values=[
            "--root-path",
            "--max-logprobs",
            "--allowed-methods",
            "--allowed-headers",
            "--per-request-spec-decode-metrics",
        ],
        switches=[
            "--enable-prompt-tokens-details",
            "--enable-request-id-headers",
            "--disable-fastapi-docs",
            "--enable-server-load-tracking",
        ],
    ),
    *without_effect(
        rules.TEXT_ONLY,
        values=["--limit-mm-per-prompt", "--mm-processor-kwargs"],
        switches=["--language-model-only"],
    ),
    *refused(
        rules.ONE_MACHINE,
        values=["--tensor-parallel-size -tp", "--pipeline-parallel-size -pp", "--nnodes"],
        unless=["1"],
    ),
    *refused(rules.ONE_MACHINE, values=["--kv-transfer-config"]),
    *refused(
        "download that revision, and give its folder",
        values=["--revision", "--tokenizer-revision"],
        unless=["main"],
    ),
    *refused(
        "the format is found from the files",
        values=["--load-format"],
        unless=["auto", "safetensors", "gguf"],
    ),
    *refused(
        "Hugging Face's files and chat templates are always used",
        values=["--tokenizer-mode", "--config-format"],
        unless=["auto", "hf", "slow"],
    ),
    *refused(
        "a template gets each message's content as one string",
        values=["--chat-template-content-format"],
        unless=["auto", "string"],
    ),
    *refused(
        "write additionalProperties: false in each schema",
        switches=[f"{_STRUCTURED}disable_additional_properties"],
    ),
    *refused(
        "a grammar begins where reasoning ends", switches=[f"{_STRUCTURED}enable_in_reasoning"]
    ),
    *refused(rules.AS_PUBLISHED, values=["--hf-overrides", "--rope-theta"], unless=["{}", "none"]),
    # In llama.cpp, `none` turns the model's own scaling off.
    *refused(rules.AS_PUBLISHED, values=["--rope-scaling"], unless=["{}"]),
    *refused(
        rules.NO_ADAPTERS, values=["--lora-modules", "--max-loras"], switches=["--enable-lora"]
    ),
    *refused(rules.GENERATION_ONLY, values=["--task", "--runner"], unless=["auto", "generate"]),
    *refused("requests take turns", values=["--scheduling-policy"], unless=["fcfs"]),
    *refused(
        "send chat_template_kwargs with each request",
        values=[
            (
                "--default-chat-template-kwargs --chat-template-kwargs "
                "$LLAMA_CHAT_TEMPLATE_KWARGS $LLAMA_ARG_CHAT_TEMPLATE_KWARGS"
            )
        ],
        unless=["{}"],
    ),
    *refused("put a proxy in front for that", values=["--ssl-ca-certs", "--middleware"]),
    *refused("put a proxy in front for that", values=["--ssl-cert-reqs"], unless=["0"]),
]
