"""The gated delta rule. A program keeps some columns of one head's state in its registers.

It takes every position's inputs from the pages, in one loop, so a replay repeats the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import RecurrenceMetadata, RuleWeights
from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import DeltaRule

PAGE = tl.constexpr(PAGE_TOKENS)
# One warp has no barrier to wait at. This many floats of state take 64 registers in each thread.
_STATE_OF_A_WARP = 2048


def gated_delta_rule(
    stored: Tensor,
    checkpoints: Tensor,
    metadata: RecurrenceMetadata,
    weights: RuleWeights,
    rule: DeltaRule,
) -> Tensor:
    rows, height = len(metadata.positions), triton.next_power_of_2(rule.key_size)
    width = min(triton.next_power_of_2(rule.value_size), max(_STATE_OF_A_WARP // height, 1))
    y = checkpoints.new_empty(rows, rule.value_heads * rule.value_size)
    launch(
        _gated_delta_rule,
        (rows, rule.value_heads, triton.cdiv(rule.value_size, width)),
        *(stored, checkpoints, *metadata, *weights, rule.key_size**-0.5, y),
        key_heads=rule.key_heads,
        value_heads=rule.value_heads,
        key_size=rule.key_size,
        value_size=rule.value_size,
        tiled=rule.tiled,
        lower_bound=rule.lower_bound,
        length=rule.length,
        padded_length=triton.next_power_of_2(rule.length),
        height=height,
        width=width,
        num_warps=1,
        fuses=False,  # or a compiler that unrolls the loop might round its copies differently
    )
    return y


@triton.jit
def _gated_delta_rule(
    stored: tl.tensor,
    checkpoints: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    resumed_positions: tl.tensor,
    resumed_slots: tl.tensor,
    page_lists: tl.tensor,
    save_lists: tl.tensor,
    lists: tl.tensor,
    convolution: tl.tensor,
    decays: tl.tensor,
    forgetting_biases: tl.tensor,
    query_scale: tl.tensor,
    y: tl.tensor,
    key_heads: tl.constexpr,
    value_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    tiled: tl.constexpr,
    lower_bound: tl.constexpr,
    length: tl.constexpr,
    padded_length: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    await_inputs()
    top, head = tl.program_id(0), tl.program_id(1)
    start = tl.load(starts + top)
    if tl.load(positions + top) != start:
        return  # the program of its segment's first row does this one's work
    own_pages, own_saves = lists + tl.load(page_lists + top), lists + tl.load(save_lists + top)
    channels: tl.constexpr = 2 * key_heads * key_size + value_heads * value_size
    all_decays: tl.constexpr = value_heads * (1 if lower_bound is None else key_size)
    slot_size: tl.constexpr = channels + all_decays + value_heads
    checkpoint_size: tl.constexpr = value_heads * key_size * value_size

    features, columns = tl.arange(0, height), tl.program_id(2) * width + tl.arange(0, width)
    in_key, in_value = features < key_size, columns < value_size
    key_head = head % key_heads if tiled else head // (value_heads // key_heads)
    of_query = key_head * key_size + features
    of_key = of_query + key_heads * key_size
    of_value = 2 * key_heads * key_size + head * value_size + columns
    back = tl.arange(0, padded_length)[:, None]
    taps, tapped = convolution + (length - 1 - back), back < length
    query_taps = tl.load(taps + of_query * length, tapped & in_key, 0.0)
    key_taps = tl.load(taps + of_key * length, tapped & in_key, 0.0)
    value_taps = tl.load(taps + of_value * length, tapped & in_value, 0.0)
    if lower_bound is None:
        of_decay = head
    else:  # The state's rows of padding are zero, so any decay will do for them.
        of_decay = head * key_size + tl.where(in_key, features, 0)[:, None]
    decay, forgetting_bias = tl.load(decays + head), tl.load(forgetting_biases + of_decay)

    cells = checkpoints + (head * key_size + features[:, None]) * value_size + columns
    real, slot = in_key[:, None] & in_value, tl.load(resumed_slots + top).to(tl.int64)
    state = tl.zeros((height, width), tl.float32)
    if slot >= 0:
        state = tl.load(cells + slot * checkpoint_size, real, 0.0)
    position, stop = tl.load(resumed_positions + top), tl.load(stops + top)
    while position < stop:
        reached = tapped & (back <= position)
        inputs = stored + _slots(own_pages, tl.where(reached, position - back, 0)) * slot_size
        query = _unit(_convolved(inputs + of_query, reached & in_key, query_taps))
        key = _unit(_convolved(inputs + of_key, reached & in_key, key_taps))
        value = _convolved(inputs + of_value, reached & in_value, value_taps)
        gates = stored + _slots(own_pages, position) * slot_size + channels
        pace = tl.load(gates + of_decay).to(tl.float32) + forgetting_bias
        writing = tl.load(gates + all_decays + head)
        saved = tl.load(own_saves + position // PAGE).to(tl.int64)

        if lower_bound is None:
            state *= tl.exp(decay * _softplus(pace))
        else:
            state *= tl.exp(lower_bound * tl.sigmoid(-decay * pace))
        surprise = value - tl.sum(key[:, None] * state, axis=0)
        state += key[:, None] * (tl.sigmoid(writing.to(tl.float32)) * surprise)
        result = tl.sum(query[:, None] * state, axis=0) * query_scale

        at = y + ((top + position - start) * value_heads + head) * value_size + columns
        if position >= start:
            tl.store(at, result, in_value)
        if (position % PAGE == PAGE - 1) & (saved >= 0):
            tl.store(cells + saved * checkpoint_size, state, real)
        position += 1


@triton.jit
def _slots(pages: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return tl.load(pages + positions // PAGE).to(tl.int64) * PAGE + positions % PAGE


@triton.jit
def _convolved(inputs: tl.tensor, reached: tl.tensor, taps: tl.tensor) -> tl.tensor:
    mixed = tl.sum(tl.load(inputs, reached, 0.0).to(tl.float32) * taps, axis=0)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _unit(head: tl.tensor) -> tl.tensor:
    return head * tl.rsqrt(tl.sum(head * head, axis=0) + 1e-6)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Add back what `1 + small` rounds away, since a slowly decaying head has small results."""
    small = tl.exp(-tl.abs(x))
    whole = 1.0 + small
    return tl.maximum(x, 0.0) + (tl.log(whole) + (small - (whole - 1.0)) / whole)
