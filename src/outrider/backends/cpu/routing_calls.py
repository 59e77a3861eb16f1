"""Records the calls of an MoE layer that send rows to experts, and sum their results."""

import numpy as np

from outrider.backends.cpu.kernels.experts import SCRATCH_FLOATS
from outrider.backends.cpu.kernels.runs import RowSet
from outrider.backends.cpu.tape import Rows, Tape
from outrider.jit.thread_pool import ONCE, Work
from outrider.models.ops import Routing
from outrider.system.arrays import FloatArray, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_ROW_GRAIN = 4


class Slots:
    """The rows that the experts see, one for each choice of each row. Layers use them in turn."""

    def __init__(self, routing: Routing, rows: int) -> None:
        self.chosen = routing.chosen
        self.row_set = RowSet(count := rows * routing.chosen)
        self.choices, self.slot_of_choice, self.row_of_slot = np.zeros((3, count), np.int64)
        self.weights = np.zeros(count, np.float32)


class RoutingCalls:
    """`touched` counts the experts that all MoE `layers` have run since it was last reset."""

    def __init__(self, tape: Tape) -> None:
        self.layers = 0
        self.touched = np.zeros(1, np.int64)
        self._tape = tape
        self._slots: dict[Routing, Slots] = {}

    def route(
        self, logits: Rows, bias: FloatArray, scales: FloatArray | None, routing: Routing
    ) -> Slots:
        if routing not in self._slots:
            self._slots[routing] = Slots(routing, logits.row_set.capacity)
        slots = self._slots[routing]
        self.layers += 1
        self._tape.record(
            "route",
            Work(logits.row_set.count, grain=_ROW_GRAIN),
            logits=logits,
            bias=bias,
            experts=routing.experts,
            chosen=routing.chosen,
            softmax=routing.scoring == "softmax",
            normalized=routing.normalized,
            scale=routing.scale,
            groups=routing.groups,
            chosen_groups=routing.chosen_groups,
            scales=scales,
            choices=slots.choices,
            weights=slots.weights,
            scratch=self._tape.scratch(SCRATCH_FLOATS * routing.experts),
        )
        self._tape.record(
            "sort_by_expert",
            Work(ONCE),
            rows=logits.row_set.table,
            experts=routing.experts,
            chosen=routing.chosen,
            choices=slots.choices,
            cursors=np.zeros(routing.experts, np.int64),
            slots=slots.row_set.table,
            slot_of_choice=slots.slot_of_choice,
            row_of_slot=slots.row_of_slot,
            touched=self.touched,
        )
        return slots

    def sum_choices(self, results: Rows, slots: Slots, row_set: RowSet) -> Rows:
        out = Rows.new("sum_choices", row_set, results.width)
        self._tape.record(
            "sum_choices",
            Work(row_set.count, grain=_ROW_GRAIN),
            results=results,
            chosen=slots.chosen,
            slot_of_choice=slots.slot_of_choice,
            weights=slots.weights,
            width=round_up(results.width, BLOCK),
            out=out,
        )
        return out
