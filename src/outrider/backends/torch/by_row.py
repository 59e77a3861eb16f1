"""`Kernels` for tensors on the CPU, where Triton has only its interpreter.

Each row is copied and computed alone, so that its place and alignment cannot change its result.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional

from outrider.backends import reference
from outrider.backends.torch.kernels import Sight, Turning
from outrider.backends.torch.weights import Weight
from outrider.core.batch import PAGE_TOKENS
from outrider.core.ops import Activation, Attention, Norm, Routing

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def linear(
    x: torch.Tensor,
    weight: Weight,
    residual: torch.Tensor | None = None,
    bounds: torch.Tensor | None = None,
) -> torch.Tensor:
    _, outputs, _ = weight.fused.shape
    x, y = x.to(weight.dtype).float(), torch.zeros(len(x), outputs)
    for expert, run in enumerate(pairwise([0, len(x)] if bounds is None else bounds.tolist())):
        if rows := range(*run):
            own = slice(expert * outputs, (expert + 1) * outputs)
            matrix = weight.floats(own).to(weight.dtype).float()
            for row in rows:
                y[row] = matrix @ x[row].clone()
    y = y if weight.bias is None else y + weight.bias
    return y if residual is None else y + residual


def norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, kind: Norm, dtype: torch.dtype
) -> torch.Tensor:
    def of_row(row: torch.Tensor) -> torch.Tensor:
        row = row.view(-1, len(weight))
        row = row - row.mean(dim=1, keepdim=True) if kind.centered else row
        y = row / (row.square().mean(dim=1, keepdim=True) + kind.epsilon).sqrt() * weight
        return (y if bias is None else y + bias).flatten()

    return _each_row(of_row, x).to(dtype)


def activate(
    x: torch.Tensor, function: Activation, times: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    y = _each_row(_ACTIVATIONS[function], x)
    return (y if times is None else y * times).to(dtype)


def rotate_and_store(
    queries: torch.Tensor | None,
    keys: torch.Tensor,
    values: torch.Tensor,
    turning: Turning,
    stored: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor | None:
    cos, sin = turning.waves[turning.positions, :, None].unbind(dim=1)
    half = turning.waves.shape[2]

    def turned(x: torch.Tensor) -> torch.Tensor:
        heads = x.float().unflatten(1, (-1, stored.shape[-1]))
        first, second, rest = heads.tensor_split([half, 2 * half], dim=2)
        parts = [first * cos - second * sin, second * cos + first * sin, rest]
        return torch.cat(parts, dim=2).flatten(1).to(stored.dtype)

    stored.flatten(1)[slots] = torch.cat([turned(keys), values.to(stored.dtype)], dim=1)
    return None if queries is None else turned(queries)


def attend(
    queries: torch.Tensor, stored: torch.Tensor, sight: Sight, layer: Attention
) -> torch.Tensor:
    y, queries = torch.empty(queries.shape), queries.to(stored.dtype).float()
    spans = zip(sight.firsts.tolist(), sight.stops.tolist(), sight.page_lists.tolist(), strict=True)
    for row, (first, stop, page_list) in enumerate(spans):
        seen = torch.arange(first, stop)
        slots = sight.pages[page_list + seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
        keys, values = stored[slots].float().permute(1, 2, 0, 3)
        query = queries[row].clone().view(layer.kv_heads, -1, layer.head_size)
        y[row] = ((query @ keys.mT * layer.scale).softmax(dim=2) @ values).flatten()
    return y.to(stored.dtype)


def route(
    logits: torch.Tensor, bias: torch.Tensor | None, routing: Routing
) -> tuple[torch.Tensor, torch.Tensor]:
    offsets = np.zeros(1, np.float32) if bias is None else bias.numpy()
    routes = [reference.route(row.copy(), offsets, routing) for row in logits.numpy()]
    experts, weights = torch.tensor(routes).unbind(dim=2)
    return experts.int(), weights


def gumbel(keys: torch.Tensor, count: int) -> torch.Tensor:
    noise = [reference.gumbel(key, count) for [key] in keys.numpy().view("<u8").tolist()]
    return torch.tensor(np.array(noise, np.float32))


def _each_row(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.stack([function(row.float().clone()) for row in x])
