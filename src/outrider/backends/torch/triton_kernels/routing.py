"""MoE routing, which chooses each row's experts. Ties go to the lowest number."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.backends.torch.triton_kernels.launching import await_inputs, launch
from outrider.models.specs import Routing


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(len(logits), routing.chosen)
    experts = torch.empty_like(weights, dtype=torch.int32)
    members = routing.experts // routing.groups
    launch(
        _route,
        (len(logits),),
        *(logits, logits.stride(0), bias, routing.scale, experts, weights),
        softmax=routing.scoring == "softmax",
        normalized=routing.normalized,
        chosen=routing.chosen,
        chosen_groups=routing.chosen_groups,
        group_ranks=routing.group_ranks,
        groups=routing.groups,
        members=members,
        padded_groups=triton.next_power_of_2(routing.groups),
        padded_members=triton.next_power_of_2(members),
    )
    return experts, weights


@triton.jit
def _route(
    logits: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    softmax: tl.constexpr,
    normalized: tl.constexpr,
    chosen: tl.constexpr,
    chosen_groups: tl.constexpr,
    group_ranks: tl.constexpr,
    groups: tl.constexpr,
    members: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_members: tl.constexpr,
) -> None:
    await_inputs()
    row, nothing = tl.program_id(0), float("-inf")
    group, member = tl.arange(0, padded_groups)[:, None], tl.arange(0, padded_members)[None, :]
    real, numbers = (group < groups) & (member < members), group * members + member
    scores = tl.load(logits + row * stride + numbers, real, nothing)
    if softmax:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = scores if bias is None else scores + tl.load(bias + numbers, real, 0.0)
    merits = tl.where(real, merits, nothing)

    if chosen_groups < groups:
        best = tl.max(merits, axis=1, keep_dims=True)
        leader = tl.min(tl.where(merits == best, member, members), axis=1, keep_dims=True)
        if members > 1 and group_ranks > 1:
            best += tl.max(tl.where(member == leader, nothing, merits), axis=1, keep_dims=True)
        merits = tl.where(
            _ranks(best, group, groups, chosen_groups) < chosen_groups, merits, nothing
        )

    ranks = _ranks(merits, tl.where(real, numbers, groups * members), groups * members, chosen)
    taken = real & (ranks < chosen)
    if normalized:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    tl.store(experts + row * chosen + ranks, numbers, taken)
    tl.store(weights + row * chosen + ranks, scores * scale, taken)


@triton.jit
def _ranks(
    merits: tl.tensor, numbers: tl.tensor, limit: tl.constexpr, count: tl.constexpr
) -> tl.tensor:
    """Rank the best `count` from 0, and give the rest `count`. A NaN still gets a rank."""
    ranks = tl.full(merits.shape, count, tl.int32)
    for rank in tl.static_range(count):
        free = ranks == count
        leads = free & ~(merits < tl.max(tl.where(free, merits, float("-inf"))))
        ranks = tl.where(numbers == tl.min(tl.where(leads, numbers, limit)), rank, ranks)
    return ranks
