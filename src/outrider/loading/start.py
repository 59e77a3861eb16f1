"""Loads the planned models onto a back end, each with a worker that owns its KV cache."""

from dataclasses import replace
from typing import NamedTuple

from outrider.api.config import Config
from outrider.backends.interface import Backend, ModelPlan, RunnerWithHead, inventory_of
from outrider.backends.model_runner import Capacity, ForwardPass
from outrider.backends.state_kinds import allows_leaves
from outrider.frontend.chat.format import ChatFormat, chat_format_of
from outrider.frontend.chat.turn_markers import turn_markers
from outrider.loading.costs import timed_costs
from outrider.loading.memory import MemoryPlan, hybrid_state_size_of
from outrider.loading.plan import LoadPlan
from outrider.loading.resolve import ResolvedHead, ResolvedModel
from outrider.models.heads.block import BlockHead
from outrider.models.inventory import Inventory
from outrider.models.ops import DRAFT_PASS_ROWS
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.heads.block import BlockDrafter
from outrider.speculation.drafters.heads.chain import ChainDrafter, CopyingDrafter
from outrider.speculation.drafters.interface import BatchDrafter
from outrider.speculation.drafters.translating import TranslatingDrafter
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.estimates.seeding import Rehearsal
from outrider.text.vocabulary import vocabulary_difference
from outrider.text.vocabulary_bridge import VocabularyBridge
from outrider.worker.head_worker import HeadWorker
from outrider.worker.model_worker import ModelWorker


class LoadedDraft(NamedTuple):
    """Holds a running draft. `worker` has its KV cache, and for a head is the target's."""

    drafter: BatchDrafter
    runner: ForwardPass
    worker: ModelWorker
    rehearse: Rehearsal
    costs: Costs

    @property
    def name(self) -> str:
        return self.drafter.name


def start_models(
    backend: Backend, plan: LoadPlan, config: Config, chat_format: ChatFormat | None
) -> tuple[RunnerWithHead, ModelWorker, LoadedDraft | None]:
    draft, memory = plan.draft, plan.memory
    head = draft.plan if isinstance(draft, ResolvedHead) else None
    rows = config.max_step_rows
    runner, worker = start_model(backend, plan.target, memory, rows, head, config.has_adapters)
    if draft is None:
        return runner, worker, None
    drafter: BatchDrafter
    if isinstance(draft, ResolvedHead):
        assert runner.head
        drafter = _head_drafter(draft, HeadWorker(runner.head, worker.capacity.positions))
        drafting, pages, rehearse = runner.head, worker, drafter.rehearse
    else:
        drafting, pages = start_model(backend, draft, memory, DRAFT_PASS_ROWS)
        rehearse = pages.rehearse
        if vocabulary_difference(plan.target.tokenizer, draft.tokenizer):
            markers = turn_markers(chat_format), turn_markers(chat_format_of(draft.tokenizer))
            bridge = VocabularyBridge(plan.target.tokenizer, draft.tokenizer, markers)
            drafter = TranslatingDrafter(draft.name, pages, config.lookup, bridge)
        else:
            drafter = ModelDrafter(draft.name, pages, config.lookup)
    costs = timed_costs(draft.plan, pages, backend, rehearse)
    return runner, worker, LoadedDraft(drafter, drafting, pages, rehearse, costs)


def start_model(
    backend: Backend,
    model: ResolvedModel,
    memory: MemoryPlan,
    rows: int | None,
    head: ModelPlan | None = None,
    has_adapters: bool = False,
) -> tuple[RunnerWithHead, ModelWorker]:
    """Load a model for steps of up to `rows` tokens, or of as many as suit the hardware."""
    step = model.platform.step_rows().resized(rows)
    positions = min(memory.context, model.plan.architecture.max_positions)
    state = Inventory(model.plan.architecture).state
    if head:
        state |= inventory_of(head.architecture, "head").state
    capacity = Capacity(
        rows=step.most,
        prefill_beside_decoding=step.beside_decoding,
        positions=positions,
        pages=memory.pages,
        idle_pages=memory.idle_pages,
        short_context=min(model.model.decoder.config.short_context, positions),
        has_leaves=allows_leaves(state),
        has_adapters=has_adapters,
    )
    if hybrid := hybrid_state_size_of(model.plan, step.most):
        window_pages, state_checkpoints = hybrid.slots(memory.hybrid_sequences, positions)
        capacity = replace(
            capacity,
            window_pages=window_pages,
            state_checkpoints=state_checkpoints,
            reach=hybrid.reach,
        )
    runner = backend.load(model.plan, capacity, head)
    return runner, ModelWorker(runner, capacity, model.vocab_size)


def _head_drafter(resolved: ResolvedHead, worker: HeadWorker) -> HeadDrafter:
    head, readout = resolved.model.head, resolved.model.readout
    readout.load()
    if isinstance(head, BlockHead):
        return BlockDrafter(resolved.name, worker, readout, head.block)
    if copying := resolved.model.copying:
        return CopyingDrafter(resolved.name, worker, readout, copying)
    return ChainDrafter(resolved.name, worker, readout)
