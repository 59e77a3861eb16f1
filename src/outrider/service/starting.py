"""Puts the chosen models on a back end."""

from dataclasses import replace
from typing import NamedTuple

from outrider.backends.interface import Backend, ModelPlan, ProgramWithHead
from outrider.core.backend import DRAFT_PASS_ROWS, Capacity, Pass
from outrider.core.config import Config
from outrider.models.heads.block import BlockHead
from outrider.runner.head_runner import HeadRunner
from outrider.runner.runner import Runner
from outrider.service.choice import Choice
from outrider.service.costs import timed_costs
from outrider.service.memory import MemoryPlan, trail_of
from outrider.service.opening import Opened, OpenedHead
from outrider.speculation.drafters.draft_model import ModelDrafter
from outrider.speculation.drafters.heads.base import HeadDrafter
from outrider.speculation.drafters.heads.block import BlockDrafter
from outrider.speculation.drafters.heads.chain import ChainDrafter
from outrider.speculation.drafters.interface import Drafter
from outrider.speculation.estimates.costs import Costs
from outrider.speculation.estimates.seeding import Rehearsal


class LoadedDraft(NamedTuple):
    """Its state lies in the pages of `runner`, which for a head is the target's."""

    drafter: Drafter
    program: Pass
    runner: Runner
    rehearse: Rehearsal
    costs: Costs

    @property
    def name(self) -> str:
        return self.drafter.name


def start_models(
    backend: Backend, choice: Choice, config: Config
) -> tuple[ProgramWithHead, Runner, LoadedDraft | None]:
    draft, memory = choice.draft, choice.memory
    head = draft.plan if isinstance(draft, OpenedHead) else None
    program, runner = _start(backend, choice.target, memory, config.max_step_rows, head)
    if draft is None:
        return program, runner, None
    drafter: Drafter
    if isinstance(draft, OpenedHead):
        assert program.head
        drafter = _head_drafter(draft, HeadRunner(program.head, runner.capacity.positions))
        drafting, pages, rehearse = program.head, runner, drafter.rehearse
    else:
        drafting, pages = _start(backend, draft, memory, DRAFT_PASS_ROWS)
        drafter, rehearse = ModelDrafter(draft.name, pages, config.lookup), pages.rehearse
    costs = timed_costs(draft.plan, pages, backend, rehearse)
    return program, runner, LoadedDraft(drafter, drafting, pages, rehearse, costs)


def _start(
    backend: Backend, model: Opened, memory: MemoryPlan, rows: int, head: ModelPlan | None = None
) -> tuple[ProgramWithHead, Runner]:
    positions = min(memory.context, model.plan.architecture.max_positions)
    capacity = Capacity(
        rows=rows,
        positions=positions,
        pages=memory.pages,
        idle_pages=memory.idle_pages,
        short_context=min(model.model.decoder.spec.short_context, positions),
    )
    if trail := trail_of(model.plan, rows):
        recent_pages, snapshots = trail.slots(memory.trails, positions)
        capacity = replace(
            capacity, recent_pages=recent_pages, snapshots=snapshots, reach=trail.reach
        )
    program = backend.load(model.plan, capacity, head)
    return program, Runner(program, capacity, model.vocab_size)


def _head_drafter(opened: OpenedHead, runner: HeadRunner) -> HeadDrafter:
    head, readout = opened.model.head, opened.model.readout
    readout.load()
    if isinstance(head, BlockHead):
        return BlockDrafter(opened.name, runner, readout, head.block)
    return ChainDrafter(opened.name, runner, readout)
