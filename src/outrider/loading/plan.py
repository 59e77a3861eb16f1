"""Chooses a config's models and checks that they can run here, before any large download."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.api.errors import OutriderError
from outrider.backends.interface import StepRows
from outrider.loading.draft_choice import choose_draft, give_up_on
from outrider.loading.memory import (
    WORKING_BYTES,
    Footprint,
    MemoryPlan,
    hybrid_state_size_of,
    page_bytes_saved_by_int8,
    plan_memory,
)
from outrider.loading.resolve import (
    ResolvedDraft,
    ResolvedHead,
    ResolvedModel,
    names_a_draft,
    resolve_target,
)
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.speculation.drafters import lookup
from outrider.system.machine import available_memory

logger = logging.getLogger(__name__)

# Each token in the KV cache is also in a Python list, and in lookup's indexes.
_PYTHON_BYTES_PER_TOKEN = 40 + lookup.BYTES_PER_TOKEN
_DEFAULT_DRAFT_TOKENS = {"auto": 15, "fixed": 4}


@dataclass(frozen=True)
class LoadPlan:
    """Says what will be loaded, by each of the machine's `tenants`."""

    config: Config
    target: ResolvedModel
    draft: ResolvedDraft | None
    draft_note: str | None
    memory: MemoryPlan
    tenants: int

    def downloaded(self, strict: bool = False) -> "LoadPlan":
        """Download the weights. Unless `strict`, an unnamed draft that fails yields to the next."""
        plan, failed = replace(self, target=self.target.downloaded()), list[str]()
        while plan.draft:
            try:
                return replace(plan, draft=plan.draft.downloaded())
            except OutriderError as error:
                if strict or names_a_draft(plan.config) or plan.config.draft_kind:
                    raise
                give_up_on(plan.draft.name, error)
                failed.append(plan.draft.name)
                plan = plan_for(plan.config, plan.target, plan.tenants, failed)
        return plan


def plan_load(config: Config, tenants: int = 1) -> LoadPlan:
    target, config = resolve_target(config)
    return plan_for(config, target, tenants)


def plan_for(
    config: Config, target: ResolvedModel, tenants: int = 1, failed: Collection[str] = ()
) -> LoadPlan:
    draft, note, fit = None, None, partial(fit_memory, config, target, tenants=tenants)
    if max_draft_tokens(config):
        draft, note = choose_draft(config, target, fit, failed)
    elif names_a_draft(config) or config.drafters:
        logger.warning("Speculation is off, so --draft and --drafter are ignored")
    return LoadPlan(config, target, draft, note, fit(draft), tenants)


def max_draft_tokens(config: Config, usual: int | None = None) -> int:
    """Return the longest draft. With fixed speculation, a head's `usual` length is the default."""
    if config.speculation == "off":
        return 0
    if config.max_draft_tokens is not None:
        return config.max_draft_tokens
    if usual and config.speculation == "fixed":
        return min(usual, MAX_DRAFT_TOKENS)
    return _DEFAULT_DRAFT_TOKENS[config.speculation]


def fit_memory(
    config: Config, target: ResolvedModel, draft: ResolvedDraft | None, tenants: int = 1
) -> MemoryPlan:
    """Size the KV cache. The `tenants` of one machine map the same weights, and share the rest."""
    footprint = footprint_of(config, target, draft)
    memory = config.memory_limit or memory_for(target)
    return plan_memory(
        config,
        footprint,
        available=(memory + (tenants - 1) * footprint.weight_bytes) // tenants,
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
    platform, few_rows = target.platform, StepRows().most
    rows = platform.step_rows().resized(config.max_step_rows).most
    head = draft.plan if isinstance(draft, ResolvedHead) else None
    buffers = platform.pass_bytes(target.plan, rows, head)
    saved_by_few_rows = buffers - platform.pass_bytes(target.plan, min(rows, few_rows), head)
    hybrid = [hybrid_state_size_of(target.plan, rows)]
    if isinstance(draft, ResolvedModel):
        hybrid.append(hybrid_state_size_of(draft.plan, DRAFT_PASS_ROWS))
        buffers += platform.pass_bytes(draft.plan, DRAFT_PASS_ROWS)
    savings = {
        "--quantization q4_0": sum(model.plan.weights.saved_by_q4_0() for model in models),
        "--draft none": draft.weight_bytes if draft else 0,
        f"--max-num-batched-tokens {few_rows}": saved_by_few_rows,
    }
    buffers += sum(adapter.size for adapter in target.adapters)  # which no process can share
    saved_by_int8 = sum(page_bytes_saved_by_int8(model.plan) for model in models)
    return Footprint(
        weight_bytes=sum(model.weight_bytes for model in models),
        page_bytes=page,
        hybrid_states=list(filter(None, hybrid)),
        working_bytes=WORKING_BYTES + buffers,
        savings=list(savings.items()),
        page_bytes_saved_by_int8=saved_by_int8 / config.tensor_parallel_size,
    )
