"""Sizes one model's share of a memory budget that others use too.

The share depends on the model and the budget alone, and not on what else is loaded. So a model
has the same context, and gives the same replies, every time that it is loaded.
"""

import contextlib
from dataclasses import replace

from outrider.api.config import Config
from outrider.api.errors import ConfigError
from outrider.loading.plan import LoadPlan, fit_memory, footprint_of, plan_for
from outrider.loading.resolve import resolve_target

# A model keeps this many whole contexts, if that takes no more than its usual share of the budget.
_CONTEXTS, _USUAL_SHARE = 4, 0.3
# Coding agents need a long context more than a second model, but leave room for a small one.
_LONG_CONTEXT, _LARGEST_SHARE = 65_536, 0.9


def plan_within(config: Config, budget: int, is_shared: bool) -> tuple[LoadPlan, int]:
    """Plan and download a model. Return the plan, and the most bytes that the model will take."""
    target, config = resolve_target(config)
    if is_shared and (config.max_model_len or 0) > target.model.decoder.max_positions:
        config = replace(config, max_model_len=None)  # It was meant for the longer models.
    whole = replace(config, memory_limit=config.memory_limit or budget)
    plan = plan_for(whole, target).downloaded()
    footprint, context = footprint_of(plan.config, plan.target, plan.draft), plan.memory.context
    if is_shared and not config.memory_limit:
        usual = min(footprint.needed_bytes(_CONTEXTS * context), _USUAL_SHARE * budget)
        long = min(footprint.needed_bytes(min(context, _LONG_CONTEXT)), _LARGEST_SHARE * budget)
        asked = footprint.needed_bytes(config.kv_cache_tokens or config.max_model_len or 0)
        smaller = replace(plan.config, memory_limit=min(int(max(usual, long, asked)) + 1, budget))
        with contextlib.suppress(ConfigError):  # It fits only in the whole budget.
            memory = fit_memory(smaller, plan.target, plan.draft)
            plan = replace(plan, config=smaller, memory=memory)
    state = plan.memory.pages * footprint.page_bytes + plan.memory.hybrid_bytes
    return plan, footprint.weight_bytes + footprint.working_bytes + state
