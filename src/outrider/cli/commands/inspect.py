"""`outrider inspect`: says what a model is and whether it can run here, from its headers."""

import gc
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.errors import ConfigError, OutriderError, printable
from outrider.backends.cpu.set_trial import without_a_trial
from outrider.backends.interface import ModelPlan
from outrider.frontend.chat.format import chat_format_of
from outrider.frontend.defaults import read_generation_config
from outrider.loading.draft_choice import OWN_MTP_LAYER, DraftChoice, choose_draft
from outrider.loading.plan import fit_memory, footprint_of, memory_for
from outrider.loading.pooling import plan_pooling, task_of
from outrider.loading.resolve import MTP, ResolvedDraft, ResolvedHead, ResolvedModel, resolve_target
from outrider.models.heads.block import BlockHead
from outrider.models.inventory import Inventory
from outrider.models.registry import Model
from outrider.models.specs import Indexer, LatentAttention
from outrider.system.progress import format_bytes
from outrider.text.vocabulary import vocabulary_difference

_LARGEST_PAYING_SHARE = 1 / 3
_USUAL_CONTEXT = 4096
_AMPLE_MEMORY = 10**14
Lines = Iterator[tuple[str, str]]


def run(arguments: Namespace) -> None:
    """Print each line as soon as it is known, since a failed check ends the report."""
    gc.disable()  # Walking a large model's tensors again and again would take a third of the time.
    try:
        for number, config in enumerate(arguments.settings.required_configs()):
            print(end="\n\n" * bool(number))
            for label, text in _report(config):
                print(f"{label:<14}{printable(text)}".rstrip(), flush=True)
    finally:
        gc.enable()


def _pooling(config: Config) -> Lines:
    with without_a_trial():
        plan = plan_pooling(config)
        needed = format_bytes(plan.needed_bytes)
    for label, _, text in (line.partition(" ") for line in plan.summary()):
        yield label, text.lstrip()
    if missing := plan.plan.checkpoint.missing_bytes:
        yield "To download", format_bytes(missing)
    yield "Fits here", f"yes, in {needed}"


def _report(config: Config) -> Lines:
    try:
        with without_a_trial():  # which would take most of a minute to compile
            target, config = resolve_target(config)
    except OutriderError:
        # Asked only now, since it opens the model again, and the largest have 300,000 tensors.
        if task_of(config) == "generate":
            raise
        yield from _pooling(config)
        return
    yield from _describe("Model", target.model, target.plan)
    read_generation_config(target.plan.checkpoint, target.tokenizer, target.vocab_size, config)
    if chat := chat_format_of(target.tokenizer, config.chat_template):
        tools = chat.tool_parser
        how = f"in the {tools.name} format" if tools else "explained in the prompt"
        yield "Chat", f"has a chat template; tool calls are {how}"
    else:
        yield "Chat", "has no chat template; give one with --chat-template"
    for adapter in target.adapters:
        yield "Adapter", f"{adapter.stored.name}, {format_bytes(adapter.size)}"
    yield "", ""
    draft, note = _usual_draft(config, target)
    if isinstance(draft, ResolvedHead):
        yield from _describe_head(draft)
    elif draft:
        yield from _describe("Draft", draft.model, draft.plan)
        yield from _pair(target, draft)
    else:
        yield "Draft", note or "none"
    yield "", ""
    yield from _memory(config, target, draft)


def _usual_draft(config: Config, target: ResolvedModel) -> DraftChoice:
    """Choose the draft as a start would: here, or on a larger machine if this one is too small."""
    try:
        fit_memory(config, target, None)
    except ConfigError:
        config = replace(config, memory_limit=_AMPLE_MEMORY)
    return choose_draft(config, target, partial(fit_memory, config, target))


def _describe(role: str, model: Model, plan: ModelPlan) -> Lines:
    config, weights, checkpoint = model.decoder.config, plan.weights, plan.checkpoint
    inventory = Inventory(model.decoder)
    attention = inventory.kv_caches
    shape = [f"{len(config.layers)} layers", f"hidden size {config.hidden_size}"]
    if shown := min(attention, key=lambda each: bool(each.window), default=None):
        shape.append(f"{shown.heads} heads of {shown.head_size} ({shown.kv_heads} KV)")
    elif latent := next((s for s in inventory.state if isinstance(s, LatentAttention)), None):
        shape.append(
            f"{latent.heads} heads over {latent.latent_size + latent.key_size} cached values"
        )
    if indexer := next((s for s in inventory.state if isinstance(s, Indexer)), None):
        shape.append(f"attention to the best {indexer.chosen_pools * indexer.pool_size:,} tokens")
    yield role, checkpoint.name
    yield "Architecture", f"{model.family}: {', '.join(shape)}, vocabulary {config.vocab_size:,}"
    parameters = _count(sum(math.prod(tensor.shape) for tensor in model.tensors.values()))
    if routing := weights.routing:
        yield "Experts", f"{routing.chosen} of {routing.experts} active for each token"
        parameters += f" ({_count(weights.one_row.products)} active)"
    yield "Parameters", parameters
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.type.name] += tensor.shape[0] * tensor.row_bytes
    yield "Stored as", ", ".join(f"{kind} {format_bytes(n)}" for kind, n in sizes.most_common())
    yield "Runs as", f"{weights.type_names}, {format_bytes(weights.size)}, on {plan.runs_on}"
    window = next((each.window for each in attention if each.windowed), None)
    sliding = f", with a sliding window of {window:,}" if window else ""
    yield "Context", f"{config.max_positions:,} tokens{sliding}"
    if checkpoint.missing_bytes:
        yield "To download", format_bytes(checkpoint.missing_bytes)


def _describe_head(draft: ResolvedHead) -> Lines:
    head, weights, built_in = draft.model.head, draft.plan.weights, draft.name == MTP
    layers = f"{len(head.layers)} layer{'s' * (len(head.layers) > 1)}"
    drafts = head.block.drafts_in(head.block.size) if isinstance(head, BlockHead) else 1
    yield "Draft", OWN_MTP_LAYER if built_in else draft.name
    yield (
        "Architecture",
        f"{draft.model.kind} head: {layers}, hidden size {head.hidden_size}, "
        f"vocabulary {head.output.outputs:,}, {drafts} draft token{'s' * (drafts > 1)} a pass",
    )
    after = ", ".join("all" if layer < 0 else str(layer) for layer in head.aux_layers)
    yield "Reads", f"the target's hidden states after {after} layers"
    yield "Runs as", f"{weights.type_names}, {format_bytes(draft.weight_bytes)}"
    if (missing := draft.plan.checkpoint.missing_bytes) and not built_in:
        yield "To download", format_bytes(missing)
    yield "Pair", "compatible: its hidden size, layers and vocabulary match the target"


def _pair(target: ResolvedModel, draft: ResolvedModel) -> Lines:
    shared = min(len(target.tokenizer.pieces), len(draft.tokenizer.pieces))
    if vocabulary_difference(target.tokenizer, draft.tokenizer):
        yield "Pair", "compatible: their vocabularies differ, so draft tokens are translated"
    else:
        yield "Pair", f"compatible: the {shared:,} token ids that they share are the same tokens"
    share = draft.plan.weights.one_row.bytes / target.plan.weights.one_row.bytes
    outlook = "small enough to help" if share < _LARGEST_PAYING_SHARE else "too large to help much"
    yield "", f"the draft's active weights are {share:.0%} of the target's: {outlook}"


def _memory(config: Config, target: ResolvedModel, draft: ResolvedDraft | None) -> Lines:
    footprint = footprint_of(config, target, draft)
    longest = config.max_model_len or target.model.decoder.max_positions
    needs = (
        f"{format_bytes(footprint.needed_bytes(tokens))} for a context of {tokens:,}"
        for tokens in sorted({min(longest, _USUAL_CONTEXT), longest})
    )
    yield "Memory", ", ".join(needs)
    yield "KV cache", f"{footprint.page_bytes / PAGE_TOKENS / 1e3:.0f} kB a token"
    if each := footprint.hybrid_bytes(1, longest) - footprint.hybrid_bytes(0, longest):
        yield "", f"plus up to {format_bytes(each)} a request for sliding-window or recurrent state"
    yield "Available", format_bytes(memory_for(target))
    yield (
        "Fits here",
        f"yes, with a context of {fit_memory(config, target, draft).context:,} tokens",
    )


def _count(parameters: int) -> str:
    if parameters >= 1e9:
        return f"{parameters / 1e9:.2f} billion"
    return f"{parameters / 1e6:.3g} million"
