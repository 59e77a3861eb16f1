"""Gives the planner its first estimates of how long a model's forward passes take."""

import logging

from outrider.api.config import PAGE_TOKENS, Config
from outrider.api.controls import read_expert_costs, read_step_costs
from outrider.backends.interface import Backend, ModelPlan
from outrider.loading.plan import max_draft_tokens
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.estimates.learned_costs import LearnedCosts
from outrider.speculation.estimates.routing import ExpertSpread
from outrider.speculation.estimates.seeding import Rehearsal, given_seed, seed_costs
from outrider.worker.model_worker import ModelWorker

logger = logging.getLogger(__name__)

# A head is timed for few requests at once, since each may need a block of many tokens.
_MOST_TIMED_REQUESTS = 4
_USUAL_CONTEXT = 4096


def target_costs(config: Config, plan: ModelPlan, worker: ModelWorker, backend: Backend) -> Costs:
    if not max_draft_tokens(config):  # With nothing to plan, any costs will do.
        return Costs({1: 1.0, 2: 2.0})
    if table := read_step_costs(config.controls.step_costs):
        return Costs(table)
    given = read_expert_costs(config.controls.expert_costs)
    if given and not plan.weights.routing:
        logger.warning("%s has no experts, so --expert-costs is ignored", plan.checkpoint.name)
    elif given:
        seed = given_seed(given, spread := _spread(plan))
        return LearnedCosts(seed, _per_context(plan, worker, seed[1]), spread, given.per_expert)
    return timed_costs(plan, worker, backend, worker.rehearse)


def timed_costs(
    plan: ModelPlan, worker: ModelWorker, backend: Backend, rehearse: Rehearsal
) -> LearnedCosts:
    setup = f"{plan.fingerprint()} {backend.setup}"
    name, most = plan.checkpoint.name, min(worker.capacity.rows, worker.capacity.positions)
    context = 0
    if plan.weights.use == "head":  # It drafts from the target's hidden states, so needs some.
        name, most, context = f"the head in {name}", _MOST_TIMED_REQUESTS, 1
    seed = seed_costs(worker, rehearse, most, name, setup, context, backend.turns)
    per_expert = _seconds_to_read(plan.weights.one_expert.bytes, plan, seed[1])
    return LearnedCosts(seed, _per_context(plan, worker, seed[1]), _spread(plan), per_expert)


def _spread(plan: ModelPlan) -> ExpertSpread:
    routing = plan.weights.routing
    return ExpertSpread(routing.experts, routing.chosen) if routing else ExpertSpread()


def _per_context(plan: ModelPlan, worker: ModelWorker, one_row: float) -> float:
    """Estimate the seconds that each token of context adds. A sliding window counts in part."""
    covered = min(worker.capacity.reach / _USUAL_CONTEXT, 1)
    page_bytes = plan.state_bytes.page + covered * plan.state_bytes.window_page
    return _seconds_to_read(page_bytes / PAGE_TOKENS, plan, one_row)


def _seconds_to_read(size: float, plan: ModelPlan, one_row: float) -> float:
    """Assume that memory is read as fast as the weights are when decoding one token."""
    return one_row * size / plan.weights.one_row.bytes
