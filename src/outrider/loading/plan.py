"""Chooses a config's models and checks that they can run here, before any large download."""

import logging
from dataclasses import dataclass, replace

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.api.errors import ConfigError, OutriderError
from outrider.loading.known_drafts import known_draft_for
from outrider.loading.memory import Footprint, MemoryPlan, hybrid_state_size_of, plan_memory
from outrider.loading.resolve import (
    AUTO,
    MTP,
    NONE,
    ResolvedDraft,
    ResolvedHead,
    ResolvedModel,
    names_a_draft,
    resolve_draft,
    resolve_target,
)
from outrider.models.heads.mtp_layers import has_mtp
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.speculation.drafters import lookup
from outrider.system.machine import available_memory

logger = logging.getLogger(__name__)

OWN_MTP_LAYER = "the model's own MTP layer"
# Each token in the KV cache is also in a Python list, and in lookup's indexes.
_PYTHON_BYTES_PER_TOKEN = 40 + lookup.BYTES_PER_TOKEN
_DEFAULT_DRAFT_TOKENS = {"auto": 15, "fixed": 4}


@dataclass(frozen=True)
class LoadPlan:
    """Says what will be loaded. If an `optional` draft fails, the target runs without it."""

    target: ResolvedModel
    draft: ResolvedDraft | None
    draft_note: str | None
    optional: bool
    memory: MemoryPlan

    def downloaded(self) -> "LoadPlan":
        plan = replace(self, target=self.target.downloaded())
        if not plan.draft:
            return plan
        try:
            return replace(plan, draft=plan.draft.downloaded())
        except OutriderError as error:
            if not plan.optional:
                raise
            return replace(plan, draft=None, draft_note=_do_without(plan.draft.name, error))


def plan_load(config: Config) -> LoadPlan:
    target, config = resolve_target(config)
    draft, note = None, None
    if max_draft_tokens(config):
        draft, note = choose_draft(config, target)
    elif names_a_draft(config) or config.drafters:
        logger.warning("Speculation is off, so --draft and --drafter are ignored")
    memory = fit_memory(config, target, draft)
    return LoadPlan(target, draft, note, not (names_a_draft(config) or config.draft_kind), memory)


def max_draft_tokens(config: Config, usual: int | None = None) -> int:
    """Return the longest draft. With fixed speculation, a head's `usual` length is the default."""
    if config.speculation == "off":
        return 0
    if config.max_draft_tokens is not None:
        return config.max_draft_tokens
    if usual and config.speculation == "fixed":
        return min(usual, MAX_DRAFT_TOKENS)
    return _DEFAULT_DRAFT_TOKENS[config.speculation]


def choose_draft(config: Config, target: ResolvedModel) -> tuple[ResolvedDraft | None, str | None]:
    """Return the draft, if any, and what to tell the user about it at start-up."""
    name, kind = config.draft, config.draft_kind
    if name == NONE:
        return None, None
    if kind == "mtp" and name in (None, AUTO, config.model):
        return resolve_draft(MTP, config, target), OWN_MTP_LAYER
    if kind and not name:
        raise ConfigError(f"the draft kind is {kind}, but no draft is named; give one with --draft")
    if name and name != AUTO:
        draft = resolve_draft(name, config, target)
        if isinstance(draft, ResolvedHead):
            return draft, f"{draft.model.kind} head for {target.name}"
        return draft, None
    if has_mtp(target.plan.checkpoint):
        return _if_usable(MTP, config, target, f"{OWN_MTP_LAYER}, which --draft none turns off")
    known = known_draft_for(target.model, target.plan.checkpoint)
    if not name:
        return None, known and f"none; for more speed, try --draft auto, which adds {known}"
    if known is None:
        return None, "none: --draft auto knows no draft model for this one"
    return _if_usable(known, config, target, f"{known}, picked by --draft auto")


def fit_memory(
    config: Config, target: ResolvedModel, draft: ResolvedDraft | None, tenants: int = 1
) -> MemoryPlan:
    """Size the KV cache. The `tenants` of one machine map the same weights, and share the rest."""
    footprint = footprint_of(config, target, draft)
    return plan_memory(
        config,
        footprint,
        available=(memory_for(target) + (tenants - 1) * footprint.weight_bytes) // tenants,
        model_context=target.model.decoder.max_positions,
        gpu=target.plan.runs_on if target.is_on_gpu else None,
    )


def memory_for(target: ResolvedModel) -> int:
    """Return the bytes that are available where the model will run: on the GPU, or in RAM."""
    on_device = target.platform.device_memory()
    return available_memory() if on_device is None else on_device


def footprint_of(config: Config, target: ResolvedModel, draft: ResolvedDraft | None) -> Footprint:
    models = [model for model in (target, draft) if model]
    page = sum(model.plan.state_bytes.page for model in models)
    page += PAGE_TOKENS * _PYTHON_BYTES_PER_TOKEN
    hybrid = [hybrid_state_size_of(target.plan, config.max_step_rows)]
    if isinstance(draft, ResolvedModel):
        hybrid.append(hybrid_state_size_of(draft.plan, DRAFT_PASS_ROWS))
    return Footprint(sum(model.weight_bytes for model in models), page, list(filter(None, hybrid)))


def _if_usable(
    name: str, config: Config, target: ResolvedModel, note: str
) -> tuple[ResolvedDraft | None, str]:
    try:
        fit_memory(config, target, draft := resolve_draft(name, config, target))
    except OutriderError as error:
        return None, _do_without(name, error)
    return draft, note


def _do_without(name: str, error: OutriderError) -> str:
    """Warn that an optional draft has failed, and return the note for start-up."""
    name = OWN_MTP_LAYER if name == MTP else name
    logger.warning("Continuing without %s as the draft: %s", name, error)
    return f"none: {name} cannot be used"
