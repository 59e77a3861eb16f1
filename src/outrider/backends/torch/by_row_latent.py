"""The indexer and MLA for `by_row`."""

import torch
from torch import Tensor

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import AttentionMetadata, IndexerMetadata, Selection
from outrider.models.specs import Indexer, LatentAttention


def slots_of(pages: Tensor, positions: Tensor) -> Tensor:
    return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def visible_slots(metadata: AttentionMetadata, row: int) -> Tensor:
    stored_at = torch.arange(int(metadata.firsts[row]), int(metadata.stops[row]))
    stored_at[-1:] += metadata.displacements[row]
    return slots_of(metadata.pages[metadata.page_lists[row] :], stored_at)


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
    queries: Tensor | None,
    key_queries: Tensor | None,
    entries: Tensor,
    metadata: AttentionMetadata,
    selection: Selection | None,
    layer: LatentAttention,
) -> Tensor:
    given = [x.to(entries.dtype).float() for x in (queries, key_queries) if x is not None]
    joined, results = torch.cat([x.unflatten(1, (layer.heads, -1)) for x in given], dim=2), []
    for row, heads in enumerate(joined):
        slots = visible_slots(metadata, row)
        if selection is not None:
            slots = slots[torch.isin(slots, selection.slots[row, : selection.counts[row]])]
        seen = entries[slots].float()
        scored, latents = seen[:, -heads.shape[1] :], seen[:, : layer.latent_size]
        for query in heads:  # A matmul's bits would depend on the number of heads.
            weights = ((scored * query).sum(dim=1) * layer.scale).softmax(dim=0)
            results.append((weights[:, None] * latents).sum(dim=0))
    return torch.cat(results).view(len(joined), -1).to(entries.dtype)
