"""`Kernels` for tensors on the CPU, where Triton has only its interpreter.

Each row is copied and computed alone, so that its place and alignment cannot change its result.
Nor can a feature's place in its row, which differs between the shards of a split model.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outrider.api.config import PAGE_TOKENS
from outrider.backends import reference
from outrider.backends.row_sampling import COLDEST, NOT_FINITE, NOTHING_ALLOWED
from outrider.backends.torch.by_row_latent import attend_latent as attend_latent
from outrider.backends.torch.by_row_latent import select_positions as select_positions
from outrider.backends.torch.by_row_latent import slots_of, visible_slots
from outrider.backends.torch.by_row_latent import store_index_keys as store_index_keys
from outrider.backends.torch.by_row_streams import read_streams as read_streams
from outrider.backends.torch.by_row_streams import stream_coefficients as stream_coefficients
from outrider.backends.torch.by_row_streams import write_streams as write_streams
from outrider.backends.torch.kernels import (
    KV_BLOCK,
    AttentionMetadata,
    HeadNorms,
    KvCache,
    RecurrenceMetadata,
    RopeTable,
    RuleWeights,
)
from outrider.backends.torch.weights import Weight
from outrider.models.specs import (
    GLU_CAP,
    GLU_SHARPNESS,
    LEAST_SQUARE,
    Activation,
    AttentionSpec,
    DeltaRule,
    Norm,
    Routing,
    Vector,
)

_PRODUCTS_AT_ONCE = 1 << 18
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "identity": lambda x: x,
    "root_sigmoid": lambda x: (x.sign() * x.abs().clamp(min=LEAST_SQUARE).sqrt()).sigmoid(),
    "capped_glu": lambda x: x.clamp(max=GLU_CAP) * (GLU_SHARPNESS * x.clamp(max=GLU_CAP)).sigmoid(),
}


def linear(
    x: Tensor, weight: Weight, residual: Tensor | None = None, bounds: Tensor | None = None
) -> Tensor:
    outputs = weight.fused.outputs
    x, y = x.to(weight.dtype).float(), torch.zeros(len(x), outputs)
    for expert, run in enumerate(pairwise([0, len(x)] if bounds is None else bounds.tolist())):
        if rows := range(*run):
            own = torch.arange(expert * outputs, (expert + 1) * outputs)
            matrix = weight.floats(own).to(weight.dtype).float()
            for few in torch.tensor(rows).split(max(_PRODUCTS_AT_ONCE // matrix.numel(), 1)):
                y[few] = (matrix * x[few, None]).sum(dim=2)
            if weight.bias is not None:
                y[rows.start : rows.stop] += weight.bias[own]
    return y if residual is None else y + residual


def gated(
    x: Tensor,
    weight: Weight,
    function: Activation,
    dtype: torch.dtype,
    bounds: Tensor | None = None,
) -> Tensor:
    gates, ups = linear(x, weight, bounds=bounds).chunk(2, dim=1)
    return activate(gates, function, ups, dtype)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, kind: Norm, dtype: torch.dtype) -> Tensor:
    def of_row(row: Tensor) -> Tensor:
        row = row.view(-1, len(weight))
        row = row - row.mean(dim=1, keepdim=True) if kind.centered else row
        y = row / (row.square().mean(dim=1, keepdim=True) + kind.epsilon).sqrt() * weight
        return (y if bias is None else y + bias).flatten()

    return _each_row(of_row, x).to(dtype)


def activate(x: Tensor, function: Activation, times: Tensor | None, dtype: torch.dtype) -> Tensor:
    name, _, clamp = function.partition(":")  # as `with_limit` joins them
    if clamp:
        limit = float(clamp)
        x = x.float().clamp(max=limit)
        times = None if times is None else times.float().clamp(-limit, limit)
    y = _evenly(_ACTIVATIONS[name], x.float())
    if times is not None and name == "capped_glu":
        times = times.float().clamp(-GLU_CAP, GLU_CAP) + 1
    return (y if times is None else y * times).to(dtype)


def rotate(x: Tensor, rope: RopeTable, head_size: int, dtype: torch.dtype) -> Tensor:
    cos, sin = rope.cos_sin[rope.positions, :, None].unbind(dim=1)
    half, heads = rope.cos_sin.shape[2], x.float().unflatten(1, (-1, head_size))
    first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
    parts = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(parts, dim=2).flatten(1).to(dtype)


def rotate_and_store(
    queries: Tensor | None,
    keys: Tensor,
    values: Tensor,
    rope: RopeTable,
    cache: KvCache,
    slots: Tensor,
    norms: HeadNorms,
) -> Tensor | None:
    entries, scales, dtype = cache

    def prepared(x: Tensor, gains: Tensor | None) -> Tensor:
        if gains is not None:
            x = norm(x, gains, None, Norm(Vector("", len(gains)), norms.epsilon), torch.float32)
        return rotate(x, rope, entries.shape[-1], torch.float32)

    new = torch.cat([prepared(keys, norms.keys), values.float()], dim=1).view(
        -1, *entries.shape[1:]
    )
    if scales is not None:
        peaks = [block.abs().amax(dim=3) for block in new.split(KV_BLOCK, dim=3)]
        scales[slots] = torch.stack(peaks, dim=3) / torch.iinfo(entries.dtype).max
        new = (new / _spread(scales[slots], new) + 0.5).floor().nan_to_num(0, 0, 0)
    entries[slots] = new.to(entries.dtype)
    return None if queries is None else prepared(queries, norms.queries).to(dtype)


def attend(
    queries: Tensor,
    cache: KvCache,
    metadata: AttentionMetadata,
    layer: AttentionSpec,
    sinks: Tensor | None = None,
) -> Tensor:
    y, queries = torch.empty(queries.shape), queries.to(cache.dtype).float()
    for row in range(len(queries)):
        slots = visible_slots(metadata, row)
        seen = cache.entries[slots].float()
        if cache.scales is not None:
            seen *= _spread(cache.scales[slots], seen)
        keys, values = seen.permute(1, 2, 0, 3)
        query = queries[row].clone().view(layer.kv_heads, -1, layer.head_size)
        scores = query @ keys.mT * layer.scale
        if cap := layer.softcap:
            scores = cap * _evenly(torch.tanh, scores / cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(layer.kv_heads, -1, 1)], dim=2)
        y[row] = (scores.softmax(dim=2)[..., : len(slots)] @ values).flatten()
    return y.to(cache.dtype)


def store_inputs(
    x: Tensor, forgetting: Tensor, writing: Tensor, stored: Tensor, slots: Tensor
) -> None:
    stored[slots] = torch.cat([each.to(stored.dtype) for each in (x, forgetting, writing)], dim=1)


def gated_delta_rule(
    stored: Tensor,
    checkpoints: Tensor,
    metadata: RecurrenceMetadata,
    weights: RuleWeights,
    rule: DeltaRule,
) -> Tensor:
    results = []
    for row in (metadata.positions == metadata.starts).nonzero().flatten().tolist():
        start, stop, first, slot, pages, saves = (int(each[row]) for each in metadata[1:-1])
        state = checkpoints[slot].clone() if slot >= 0 else torch.zeros(checkpoints.shape[1:])
        for position in range(first, stop):
            reached = torch.arange(max(position + 1 - rule.length, 0), position + 1)
            inputs = stored[slots_of(metadata.lists[pages:], reached)].float()
            result = _advance(state, inputs, weights, rule)
            if position >= start:
                results.append(result)
            page, place = divmod(position, PAGE_TOKENS)
            if place == PAGE_TOKENS - 1 and (saved := int(metadata.lists[saves + page])) >= 0:
                checkpoints[saved] = state
    return torch.stack(results)


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    offsets = np.zeros(1, np.float32) if bias is None else bias.numpy()
    routes = [reference.route(row.copy(), offsets, routing) for row in logits.numpy()]
    experts, weights = torch.tensor(routes).unbind(dim=2)
    return experts.int(), weights


def draw(logits: Tensor, processed: Tensor, floors: Tensor | None, settings: Tensor) -> Tensor:
    _, _, temperature, forced, from_drafter = settings.split(1, dim=1)
    temperature, peak = temperature.view(torch.float32), processed.amax(1, keepdim=True)
    scores = gumbel(settings[:, :2].contiguous(), logits.shape[1]) * temperature + processed
    if floors is not None:
        scores.masked_fill_(processed < floors, -torch.inf)
    tokens = scores.argmax(1, keepdim=True)
    warmth = temperature.clamp(min=COLDEST).where(temperature > 0, 1)
    weights = _each_row(torch.exp, (processed - peak) / warmth)
    probabilities = weights.gather(1, tokens) / _each_row(torch.sum, weights)[:, None]
    tokens = tokens.where(peak > -torch.inf, NOTHING_ALLOWED).where(forced < 0, forced)
    tokens = tokens.where(logits.isfinite().all(1, keepdim=True) | (from_drafter > 0), NOT_FINITE)
    return torch.cat([tokens.double(), probabilities.nan_to_num(0).double()], dim=1)


def gumbel(keys: Tensor, count: int) -> Tensor:
    noise = [reference.gumbel(key, count) for [key] in keys.numpy().view("<u8").tolist()]
    return torch.tensor(np.array(noise, np.float32))


def _advance(state: Tensor, inputs: Tensor, weights: RuleWeights, rule: DeltaRule) -> Tensor:
    """Advance `state` past the last of `inputs`, and return that position's result."""
    taps = weights.convolution.view(rule.channels, rule.length).T[-len(inputs) :]
    mixed = _evenly(functional.silu, reduce(torch.add, inputs[:, : rule.channels] * taps))
    heads, values = mixed.tensor_split([2 * rule.key_heads * rule.key_size])
    heads = heads.view(2, rule.key_heads, rule.key_size, 1)
    heads = heads / (heads.square().sum(dim=2, keepdim=True) + 1e-6).sqrt()
    group = rule.value_heads // rule.key_heads
    query, key = heads.repeat(1, group, 1, 1) if rule.tiled else heads.repeat_interleave(group, 1)
    forgetting, writing = inputs[-1, rule.channels :].tensor_split([-rule.value_heads])

    pace = (forgetting + weights.forgetting_bias).view(rule.value_heads, -1, 1)
    decay = weights.decay[:, None, None]
    if rule.lower_bound is None:
        state *= (decay * _evenly(functional.softplus, pace)).exp()
    else:
        state *= (rule.lower_bound * _evenly(torch.sigmoid, -decay * pace)).exp()
    surprise = values.view(rule.value_heads, -1) - (key * state).sum(dim=1)
    state += key * (_evenly(torch.sigmoid, writing)[:, None] * surprise)[:, None]
    result: Tensor = (query * state).sum(dim=1).flatten() * rule.key_size**-0.5
    return result


def _spread(scales: Tensor, heads: Tensor) -> Tensor:
    return scales.repeat_interleave(KV_BLOCK, dim=3)[..., : heads.shape[3]]


def _evenly(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Pad to whole vectors, since PyTorch rounds the numbers after the last one differently."""
    padded = functional.pad(x.flatten(), (0, -x.numel() % 64))
    return function(padded)[: x.numel()].view(x.shape)


def _each_row(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.stack([function(row.float().clone()) for row in x])
