"""Routing in a mixture of experts (MoE).

Each of a row's choices becomes a row of its own, a *slot*. Slots are sorted by expert, so that a
matmul reads each touched expert once. A row then adds up its slots in the order of its choices,
which no neighbour can change.
"""

import math

from outrider.backends.cpu.kernels.row_groups import RowGroup, RowGroups
from outrider.jit.emitter import F32
from outrider.jit.flow import Variable, loop, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Float, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import exp, sigmoid
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, as_value, constant, maximum, select
from outrider.weights.blocks import BLOCK

# `route` needs this many floats of scratch for each expert.
SCRATCH_FLOATS = 3


def route(
    isa: InstructionSet,
    task: Task,
    *,
    logits: FloatRows,
    bias: Floats,
    experts: Int,
    chosen: Int,
    softmax: Int,
    normalized: Int,
    scale: Float,
    groups: Int,
    chosen_groups: Int,
    group_ranks: Int,
    scales: Floats,
    scratch: FloatRows,
    choices: Ints,
    weights: Floats,
) -> None:
    """Choose one row's `chosen` experts and their weights for each item. `scales` may be null."""
    scores = scratch[task.thread]
    merits, group_merits = scores + experts, scores + 2 * experts
    for row in task.items():
        _score(isa, logits[row], experts, softmax, scores)
        for expert in loop(experts):
            merits[expert] = scores[expert] + bias[expert]
        with when(chosen_groups < groups):
            size = experts // groups
            _close_groups(merits, size, groups, chosen_groups, group_ranks, group_merits)

        first, total = row * chosen, Variable(1e-20)
        for choice in loop(first + chosen, start=first):
            choices[choice] = expert = _take_best(merits, experts)
            weights[choice] = scores[expert]
            total.value += scores[expert]
        factor = select(normalized > 0, scale / total.value, scale)
        for choice in loop(first + chosen, start=first):
            weights[choice] *= factor
            with when(scales.address > 0):
                weights[choice] *= scales[choices[choice]]


def sort_by_expert(
    task: Task,
    *,
    rows: Ints,
    experts: Int,
    chosen: Int,
    choices: Ints,
    cursors: Ints,
    slots: Ints,
    slot_of_choice: Ints,
    row_of_slot: Ints,
    touched: Ints,
) -> None:
    """Fill `slots` by a counting sort, in one item, and add the number of groups to `touched`."""
    count, row_groups = RowGroups(rows).rows * chosen, RowGroups(slots)
    for expert in loop(experts):
        cursors[expert] = as_value(0)
    for choice in loop(count):
        cursors[choices[choice]] += 1

    first, row_group = Variable(0), Variable(0)
    for expert in loop(experts):
        height = cursors[expert]
        cursors[expert] = first.value
        with when(height > 0):
            row_groups[row_group.value] = RowGroup(first.value, height, expert)
            for slot in loop(first.value + height, start=first.value):
                row_groups.assign(slot, row_group.value)
            first.value += height
            row_group.value += 1
    row_groups.set_counts(count, row_group.value)
    touched[0] += row_group.value

    for choice in loop(count):
        slot_of_choice[choice] = slot = cursors[choices[choice]]
        row_of_slot[slot] = choice // chosen
        cursors[choices[choice]] = slot + 1


def sum_choices(
    task: Task,
    *,
    results: FloatRows,
    chosen: Int,
    slot_of_choice: Ints,
    weights: Floats,
    width: Int,
    out: FloatRows,
) -> None:
    """Add up the weighted results of one row's experts for each item."""
    for row in task.items():
        for feature in loop(width, step=BLOCK):
            total = Variable(constant(0, F32, BLOCK))
            for choice in loop((row + 1) * chosen, start=row * chosen):
                result = results[slot_of_choice[choice]] + feature
                total.value += weights[choice] * result.load(BLOCK)
            (out[row] + feature).store(total.value)


def _score(
    isa: InstructionSet, logits: Pointer, count: Value, softmax: Value, scores: Pointer
) -> None:
    with when(softmax > 0):
        peak, total = Variable(-math.inf), Variable(0.0)
        for index in loop(count):
            peak.value = maximum(peak.value, logits[index])
        for index in loop(count):
            scores[index] = exp(isa, logits[index] - peak.value)
            total.value += scores[index]
        for index in loop(count):
            scores[index] /= total.value
    with when(softmax.equals(0)):
        for index in loop(count):
            scores[index] = sigmoid(isa, logits[index])


def _close_groups(
    merits: Pointer, size: Value, groups: Value, kept: Value, ranks: Value, group_merits: Pointer
) -> None:
    """Leave merits only in the `kept` groups whose best one or two `ranks` add up to the most."""
    for group in loop(groups):
        best, second = Variable(-math.inf), Variable(-math.inf)
        for expert in loop((group + 1) * size, start=group * size):
            merit = merits[expert]
            second.value = select(merit > best.value, best.value, maximum(second.value, merit))
            best.value = maximum(best.value, merit)
        group_merits[group] = best.value + select((size > 1) & (ranks > 1), second.value, 0.0)
    for _ in loop(kept):
        _take_best(group_merits, groups)
    for group in loop(groups):
        with when(group_merits[group] > -math.inf):
            for expert in loop((group + 1) * size, start=group * size):
                merits[expert] = constant(-math.inf, F32)


def _take_best(values: Pointer, count: Value) -> Value:
    """Strike out the first largest value, and return its index, which is valid even with NaN."""
    index, best = Variable(0), Variable(-math.inf)
    for candidate in loop(count):
        better = values[candidate] > best.value
        index.value = select(better, candidate, index.value)
        best.value = select(better, values[candidate], best.value)
    values[index.value] = constant(-math.inf, F32)
    return index.value
