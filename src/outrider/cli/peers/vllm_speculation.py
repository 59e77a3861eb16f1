"""Translates the keys of vLLM's --speculative-config, and their older and newer flat flags."""

from outrider.api.controls import read_schedule
from outrider.cli.peers import rules
from outrider.cli.peers.rules import honoured, refused, without_effect
from outrider.cli.settings.flag import Fallback, NoEffect, OfTheDraft, Others, Outcome, Refusal
from outrider.cli.settings.kinds import TABLE, TEXT

KEY = "--speculative-config."
EXAMPLE = '{"model": "owner/name", "num_speculative_tokens": 5}'
_SCHEDULER = "--scheduler-cls"

_LOOKUP_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_DRAFT_KINDS = {
    "draft_model": "model",
    "eagle3": "eagle3",
    "dflash": "dflash",
    "dflash2": "dflash",
    "dspark": "dflash",
}
_LOOKUP_ALONE = {"draft": Fallback("none")}


def translate_method(given: str, _: Others) -> Outcome:
    method = given.strip().lower()
    if method in _LOOKUP_METHODS:
        return _LOOKUP_ALONE
    if method in ("none", "off"):
        return {"speculation": OfTheDraft("off")}
    if kind := "mtp" if method.endswith("mtp") else _DRAFT_KINDS.get(method):
        return {"draft-kind": OfTheDraft(kind)}
    return Refusal(f"{method!r} is not among ngram, suffix, {', '.join(_DRAFT_KINDS)} and mtp")


def _is_adaptive(scheduler: str) -> bool:
    return scheduler.endswith(".AdaptiveKScheduler")


def _model(name: str, _: Others) -> Outcome:
    return _LOOKUP_ALONE if name in _LOOKUP_METHODS else {"draft": name}


def _schedule(ranges: str, others: Others) -> Outcome:
    if not _is_adaptive(others.get(_SCHEDULER, "")):
        return {"draft-schedule": ranges}
    return {"draft-schedule": f"1:{max(drafts for _, drafts in read_schedule(ranges))}"}


def _scheduler(name: str, _: Others) -> Outcome:
    if _is_adaptive(name):
        return {}
    if name.startswith("vllm.") and name.endswith((".Scheduler", ".AsyncScheduler")):
        return NoEffect("Outrider has only one scheduler")
    return Refusal("vLLM's classes cannot be loaded")


FLAGS = [
    rules.section("--speculative-config -sc", KEY, EXAMPLE),
    honoured(
        f"{KEY}model --spec-model --speculative-model",
        TEXT,
        "`--draft`, whose kind is read from its files. `[ngram]` is n-gram lookup alone",
        _model,
    ),
    honoured(
        f"{KEY}method --spec-method",
        TEXT,
        "`ngram`, `ngram_gpu` and `suffix` are n-gram lookup alone. `draft_model`, "
        "`eagle3`, `dflash`, `dspark` and any `mtp` are a `--draft-kind`. Others are refused",
        translate_method,
    ),
    rules.draft_length(f"{KEY}num_speculative_tokens --spec-tokens --num-speculative-tokens"),
    honoured(
        f"{KEY}num_speculative_tokens_per_batch_size",
        TABLE,
        "`--draft-schedule`. With `AdaptiveKScheduler`, its longest length applies to every batch",
        _schedule,
    ),
    honoured(
        _SCHEDULER,
        TEXT,
        "Accepts `AdaptiveKScheduler`, as lengths already adapt, and vLLM's default schedulers",
        _scheduler,
    ),
    honoured(
        f"{KEY}suffix_decoding_max_cached_requests {KEY}suffix_decoding_corpus_tokens",
        TEXT,
        "0 is `--no-reply-memory`",
        lambda size, _: {"reply-memory": size != "0"},
    ),
    *without_effect(
        "a prefix cache hit never drops its last block", f"{KEY}disable_eagle_block_drop"
    ),
    *without_effect(
        "n-gram lookup tries every n-gram size",
        f"{KEY}prompt_lookup_max --ngram-prompt-lookup-max X",
        f"{KEY}prompt_lookup_min --ngram-prompt-lookup-min X",
        f"{KEY}suffix_decoding_max_tree_depth X",
        f"{KEY}suffix_decoding_max_spec_factor X",
        f"{KEY}suffix_decoding_min_token_prob X",
    ),
    *without_effect(
        rules.PLANNED,
        f"{KEY}disable_by_batch_size --speculative-disable-by-batch-size X",
        f"{KEY}speculative_token_tree X",
        f"{KEY}enable_adaptive_verification",
    ),
    *without_effect(
        "speculation never changes the sampled tokens or their logprobs",
        f"{KEY}draft_sample_method X",
        f"{KEY}disable_logprobs --disable-logprobs-during-spec-decoding",
    ),
    *without_effect(
        "the draft's kernels, types and context length are chosen automatically",
        f"{KEY}attention_backend X",
        f"{KEY}moe_backend X",
        f"{KEY}kv_cache_dtype X",
        f"{KEY}draft_lm_head_quantization X",
        f"{KEY}quantization --speculative-model-quantization X",
        f"{KEY}max_model_len --speculative-max-model-len X",
        f"{KEY}code_revision X",
        f"{KEY}draft_load_config X",
        f"{KEY}enforce_eager",
        f"{KEY}disable_padded_drafter_batch",
        f"{KEY}parallel_drafting",
        f"{KEY}draft_enable_eplb",
        f"{KEY}use_local_argmax_reduction",
        f"{KEY}index_share_for_mtp_iteration",
        f"{KEY}disable_mqa_scorer --speculative-disable-mqa-scorer",
    ),
    *refused(
        rules.LOSSY,
        f"{KEY}rejection_sample_method X",
        unless=["standard", "block", "strict", "probabilistic"],
    ),
    *refused(
        rules.LOSSY,
        f"{KEY}acceptance_method --spec-decoding-acceptance-method X",
        unless=["rejection_sampler"],
    ),
    *refused(
        rules.LOSSY,
        f"{KEY}synthetic_acceptance_rates X",
        f"{KEY}synthetic_acceptance_length X",
        f"{KEY}fly_window_size X",
        f"{KEY}fly_entropy_threshold X",
        f"{KEY}fly_entropy_top_k X",
        f"{KEY}posterior_threshold --typical-acceptance-sampler-posterior-threshold X",
        f"{KEY}posterior_alpha --typical-acceptance-sampler-posterior-alpha X",
    ),
    *without_effect(
        rules.SELF_TUNED,
        f"{KEY}draft_tensor_parallel_size "
        "--speculative-draft-tensor-parallel-size -spec-draft-tp X",
    ),
    *refused(rules.ONE_SPLIT, f"{KEY}draft_decode_context_parallel_size X", unless=["1"]),
    *refused(rules.ONE_SPLIT, f"{KEY}prefill_context_kv_only"),
    *refused("give the draft's own folder as its model", f"{KEY}subfolder X"),
    *refused("give the draft's own folder as its model", f"{KEY}revision X", unless=["main"]),
    *without_effect(
        "a draft with another vocabulary is always translated", f"{KEY}use_heterogeneous_vocab"
    ),
    *without_effect(
        "the head's own config says how many tokens it rescores", f"{KEY}dspark_draft_topk X"
    ),
    *refused(
        "it belongs to a method that is not supported",
        f"{KEY}xpress_topc X",
        f"{KEY}speculator_options X",
    ),
]
