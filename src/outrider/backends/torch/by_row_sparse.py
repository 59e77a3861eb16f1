"""The indexer and sparse MLA for `by_row`."""

import torch
from torch import Tensor

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import IndexerMetadata, Selection
from outrider.models.ops import Indexer, LatentAttention


def slots_of(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def store_index_keys(
    keys: Tensor, gates: Tensor, gate_bias: Tensor, pools: Tensor, slots: Tensor
) -> None:
    size = pools.shape[1] // 2
    numbers, places = slots // size, slots % size
    pools[numbers, places] = keys.to(pools.dtype)
    pools[numbers, size + places] = gates.to(pools.dtype)
    for number in numbers[places == size - 1].tolist():
        keys, gates = pools[number, :-1].float().chunk(2)
        pools[number, -1] = ((gates + gate_bias.view(size, -1)).softmax(dim=0) * keys).sum(dim=0)


def select_positions(
    queries: Tensor,
    head_weights: Tensor,
    pools: Tensor,
    metadata: IndexerMetadata,
    indexer: Indexer,
) -> Selection:
    size, queries = indexer.pool_size, queries.to(pools.dtype).float()
    slots = torch.zeros(len(queries), indexer.most_selected, dtype=torch.int32)
    counts = torch.zeros_like(metadata.positions)
    for row, position in enumerate(metadata.positions.tolist()):
        seen = slots_of(metadata.pages[metadata.page_lists[row] :], torch.arange(position + 1))
        closed = len(seen) - len(seen) % size
        keys, scores = pools[seen[:closed:size] // size, -1].float(), torch.zeros(closed // size)
        for query, weight in zip(queries[row].chunk(indexer.heads), head_weights[row], strict=True):
            scores += weight * (keys * query).sum(dim=1).relu()
        best = scores.argsort(descending=True, stable=True)[: indexer.chosen_pools].sort().values
        selected = torch.cat([seen[:closed].view(-1, size)[best].flatten(), seen[closed:]])
        slots[row, : len(selected)], counts[row] = selected, len(selected)
    return Selection(slots, counts)


def attend_latent(
    queries: Tensor, latents: Tensor, selection: Selection, layer: LatentAttention
) -> Tensor:
    queries, results = queries.to(latents.dtype).float(), []
    for row, slots, count in zip(queries, *selection, strict=True):
        seen = latents[slots[:count]].float()
        for query in row.chunk(layer.heads):  # A matmul's bits would depend on the number of heads.
            weights = ((seen * query).sum(dim=1) * layer.scale).softmax(dim=0)
            results.append((weights[:, None] * seen).sum(dim=0))
    return torch.cat(results).view(queries.shape).to(latents.dtype)
