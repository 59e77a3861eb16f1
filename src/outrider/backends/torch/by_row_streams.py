"""Hyper-connections for `by_row`. Streams are added one by one, in any batch."""

from functools import reduce

import torch
from torch import Tensor

from outrider.models.specs import HyperConnection


def stream_coefficients(
    logits: Tensor, base: Tensor, scales: Tensor, connection: HyperConnection
) -> Tensor:
    count, epsilon = connection.streams, connection.epsilon
    sizes = [count, count, count * count]

    def of_row(row: Tensor) -> Tensor:
        pre, post, mix = (row * scales.repeat_interleave(torch.tensor(sizes)) + base).split(sizes)
        mix = mix.view(count, count).softmax(dim=1) + epsilon
        for dim in ([1, 0] * connection.iterations)[1:]:
            mix /= mix.sum(dim, keepdim=True) + epsilon
        return torch.cat([pre.sigmoid() + epsilon, 2 * post.sigmoid(), mix.flatten()])

    return torch.stack([of_row(row) for row in logits])


def read_streams(streams: Tensor, coefficients: Tensor, count: int) -> Tensor:
    terms = coefficients[:, :count, None] * streams.unflatten(1, (count, -1))
    return reduce(torch.add, terms.unbind(dim=1))


def write_streams(streams: Tensor, x: Tensor, coefficients: Tensor, count: int) -> Tensor:
    _, post, *mix = coefficients[:, :, None].split(count, dim=1)
    sources = x, *streams.chunk(count, dim=1)
    terms = (shares * each[:, None] for shares, each in zip((post, *mix), sources, strict=True))
    return reduce(torch.add, terms).flatten(1)
