"""The torch back end's `Ops`. It never looks at a value, so a CUDA graph can capture a pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import torch
from torch import Tensor

from outrider.api.config import PAGE_TOKENS
from outrider.backends.torch.kernels import (
    AttentionMetadata,
    HeadNorms,
    IndexerMetadata,
    Kernels,
    RecurrenceMetadata,
    RopeTable,
    RuleWeights,
    Selection,
    with_limit,
)
from outrider.backends.torch.pages import Pages
from outrider.backends.torch.tables import RowTables
from outrider.backends.torch.weights import DeviceWeights
from outrider.models.specs import (
    Activation,
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    HiddenStateCache,
    HyperConnection,
    Indexer,
    LatentAttention,
    Matrix,
    NgramHashes,
    Norm,
    Rope,
    SharedKvAttention,
    Vector,
    window_reach,
)

_NO_NORMS = HeadNorms()


@dataclass(kw_only=True)
class TorchOps:
    """The ops of one pass. Each MoE layer appends the number of experts that it ran to `touched`.

    Norms, activations and attention feed matmuls, so their results are already in `dtype`.
    A tanh caps logits, and gates and plain products feed the residual stream: those stay float32.
    """

    kernels: Kernels
    dtype: torch.dtype
    weights: DeviceWeights
    pages: Pages
    rope_tables: Mapping[Rope, Tensor]
    rows: RowTables
    lists: Tensor
    touched: list[Tensor] = field(default_factory=list)
    _metadata: dict[object, AttentionMetadata] = field(default_factory=dict)
    _has_only_outputs: bool = False

    def embed(self, table: Matrix) -> Tensor:
        return self.weights.groups[table,][0].floats(self.rows.tokens)

    def embed_positions(self, table: Matrix, first: int) -> Tensor:
        return self.weights.groups[table,][0].floats(self.rows.positions + first)

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> Tensor:
        rows, (first, *multipliers) = self.rows, hashes.multipliers
        stored = self.pages.of[hashes].index_copy_(0, rows.window_slots.long(), rows.tokens)
        mixed, by_length = rows.tokens.long() * first, []
        is_hidden = torch.zeros_like(mixed, dtype=torch.bool)
        for back, multiplier in enumerate(multipliers, start=1):
            tokens = stored[self._window_slots(back)].long()
            is_hidden = is_hidden | (rows.positions < back) | (tokens == hashes.boundary)
            mixed = mixed ^ tokens.masked_fill(is_hidden, hashes.boundary) * multiplier
            by_length += [mixed] * hashes.heads_per_length
        sizes, offsets = self.pages.hash_constants[hashes]
        entries = torch.stack(by_length, dim=1) % sizes + offsets
        return self.weights.groups[table,][0].floats(entries.flatten()).reshape(len(entries), -1)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.float() + y

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() * factor

    def multiply(self, x: Tensor, weight: Vector) -> Tensor:
        return x.float() * self.weights.vectors[weight]

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        return x.chunk(count, dim=1)

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def convolve(self, x: Tensor, deltas: Tensor, convolution: Convolution) -> Tensor:
        base = self.weights.vectors[convolution.base].view(convolution.length, -1)
        spread = deltas[..., None].expand(-1, -1, convolution.group_size)
        weights = base + spread.reshape(len(x), *base.shape)
        earlier_rows = (self.rows.positions - self.rows.starts)[:, None]
        terms = (
            torch.where(earlier_rows >= back, weights[:, back] * x.roll(back, dims=0), 0)
            for back in range(convolution.length)
        )
        return reduce(torch.add, terms)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight, bias = self._vector(norm.weight), self._vector(norm.bias)
        return self.kernels.norm(x, weight, bias, norm, self.dtype)

    def norm_heads(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        return self.norm(x, Norm(weight, epsilon))

    def rotate(self, x: Tensor, rope: Rope, head_size: int, shift: int = 0) -> Tensor:
        rows = self.rows
        places = rows.rope_rows - rows.positions.clamp(max=-shift) if shift else rows.rope_rows
        table = RopeTable(self.rope_tables[rope], places)
        return self.kernels.rotate(x, table, head_size, self.dtype)

    def activate(
        self,
        x: Tensor,
        function: Activation,
        times: Tensor | None = None,
        limit: float | None = None,
    ) -> Tensor:
        is_kept = function in ("tanh", "identity", "root_sigmoid") or x.shape[1] == 1
        dtype = torch.float32 if is_kept else self.dtype
        return self.kernels.activate(x, with_limit(function, limit), times, dtype)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self.kernels.linear(x, self.weights.groups[matrix,][0], residual)

    def linears(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        return self._matmuls(x, matrices)

    def linear_heads(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Run the heads as experts, each of which has all the rows."""
        rows, heads = len(x), matrix.experts
        bounds = torch.arange(0, rows * heads + 1, rows, dtype=torch.int32, device=x.device)
        [y] = self._matmuls(self._transposed(x, rows, heads).flatten(0, 1), (matrix,), bounds)
        return self._transposed(y, heads, rows).flatten(1)

    def stream_coefficients(self, logits: Tensor, connection: HyperConnection) -> Tensor:
        base, scales = (self.weights.vectors[v] for v in (connection.base, connection.scales))
        return self.kernels.stream_coefficients(logits, base, scales, connection)

    def read_streams(self, streams: Tensor, coefficients: Tensor, count: int) -> Tensor:
        return self.kernels.read_streams(streams, coefficients, count)

    def write_streams(self, streams: Tensor, x: Tensor, coefficients: Tensor, count: int) -> Tensor:
        return self.kernels.write_streams(streams, x, coefficients, count)

    def gated(
        self,
        x: Tensor,
        pair: tuple[Matrix, ...],
        function: Activation,
        bounds: Tensor | None = None,
    ) -> Tensor:
        """Return `function(gate(x)) * up(x)`, in one kernel if the two have one type."""
        [weight, *others] = self.weights.groups[pair]
        if not others:
            return self.kernels.gated(x, weight, function, self.dtype, bounds)
        gates, ups = self._matmuls(x, pair, bounds)
        return self.kernels.activate(gates, function, ups, self.dtype)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: AttentionSpec,
        norms: HeadNorms = _NO_NORMS,
    ) -> Tensor:
        queries = self._rotate_and_store(queries, keys, values, layer, norms)
        metadata, sinks = self._attention_metadata(layer), self._vector(layer.sinks)
        return self.kernels.attend(queries, self.pages.kv_cache(layer), metadata, layer, sinks)

    def store(self, keys: Tensor, values: Tensor, layer: AttentionSpec) -> None:
        self._rotate_and_store(None, keys, values, layer, _NO_NORMS)

    def attend_shared(self, queries: Tensor, shared_kv: SharedKvAttention) -> Tensor:
        kv_source, rows = shared_kv.kv_source, self.rows
        places = rows.anchor_rope_rows if shared_kv.anchored else rows.rope_rows
        rope = RopeTable(self.rope_tables[shared_kv.rope], places)
        queries = self.kernels.rotate(queries, rope, kv_source.head_size, self.dtype)
        layer = replace(kv_source, heads=shared_kv.heads, scale=shared_kv.scale)
        metadata = self._attention_metadata(kv_source, from_anchor=shared_kv.anchored)
        return self.kernels.attend(queries, self.pages.kv_cache(kv_source), metadata, layer)

    def select_positions(
        self,
        queries: Tensor,
        head_weights: Tensor | None,
        keys: Tensor,
        gates: Tensor | None,
        indexer: Indexer,
    ) -> Selection:
        self.store_index_keys(keys, gates, indexer)
        rows, pools = self.rows, self.pages.index_cache(indexer)
        if head_weights is None:
            head_weights = queries.new_ones(len(queries), indexer.heads, dtype=torch.float32)
        longest = self.pages.longest_sequence
        metadata = IndexerMetadata(rows.positions, rows.page_lists, self.lists, longest)
        return self.kernels.select_positions(queries, head_weights, pools, metadata, indexer)

    def store_index_keys(self, keys: Tensor, gates: Tensor | None, indexer: Indexer) -> None:
        slots, pools, size = self.rows.slots, self.pages.index_cache(indexer), indexer.pool_size
        if gates is not None and indexer.gate_bias:
            gate_bias = self.weights.vectors[indexer.gate_bias]
            self.kernels.store_index_keys(keys, gates, gate_bias, pools, slots)
        else:  # A row that completes no pool writes to the last of the spare page.
            numbers = (slots // size).where(slots % size == size - 1, len(pools) - 1)
            pools[:, 0].index_copy_(0, numbers.long(), keys.to(self.dtype))

    def attend_latent(
        self,
        queries: Tensor | None,
        latents: Tensor,
        selection: Selection | None,
        layer: LatentAttention,
        key_queries: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        self.store_latents(latents, keys, layer)
        operands = self.pages.of[layer], self._attention_metadata(layer), selection
        return self.kernels.attend_latent(queries, key_queries, *operands, layer)

    def store_latents(self, latents: Tensor, keys: Tensor | None, layer: LatentAttention) -> None:
        entries = latents if keys is None else torch.cat([latents, keys], dim=1)
        self.pages.of[layer].index_copy_(0, self.rows.slots.long(), entries.to(self.dtype))

    def gated_delta_rule(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, rule: DeltaRule
    ) -> Tensor:
        rows, stored = self.rows, self.pages.of[rule]
        self.kernels.store_inputs(x, forgetting, writing, stored, rows.window_slots)
        extent = rows.positions, rows.starts, rows.stops
        resumed = rows.resumed_positions, rows.resumed_slots
        lists = rows.window_lists, rows.save_lists, self.lists
        metadata = RecurrenceMetadata(*extent, *resumed, *lists)
        vectors = rule.convolution, rule.decay, rule.forgetting_bias
        weights = RuleWeights(*(self.weights.vectors[each] for each in vectors))
        checkpoints = self.pages.state_checkpoints[rule]
        return self.kernels.gated_delta_rule(stored, checkpoints, metadata, weights, rule)

    def store_hidden(self, x: Tensor, hidden_cache: HiddenStateCache) -> None:
        slots = self.rows.slots if hidden_cache.reach is None else self.rows.window_slots
        self.pages.of[hidden_cache].index_copy_(0, slots.long(), x.float())

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> Tensor:
        assert back == 1 or hidden_cache.reach is not None
        slots = self.rows.slots_before if hidden_cache.reach is None else self._window_slots(back)
        kept = self.pages.of[hidden_cache][slots]
        return torch.where(self.rows.positions[:, None] >= back, kept, 0)

    def moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        experts: Experts,
        gather: Callable[[Tensor], Tensor] = lambda inner: inner,
    ) -> Tensor:
        """A rank that has only part of each expert's middle gets the rest from `gather`."""
        routing = experts.routing
        chosen, shares = self.kernels.route(router_logits, self._vector(experts.bias), routing)
        if experts.scales:
            shares = shares * self.weights.vectors[experts.scales][chosen]
        live = self.rows.live_outputs if self._has_only_outputs else self.rows.live
        # Padding goes to an expert past the last, which does not run.
        owners, order = (
            torch.where(live[:, None] > 0, chosen, routing.experts).flatten().sort(stable=True)
        )
        numbers = torch.arange(routing.experts + 1, dtype=owners.dtype, device=x.device)
        bounds = torch.searchsorted(owners, numbers, out_int32=True)
        self.touched.append((bounds.diff() > 0).sum())

        pair, function = (experts.gate, experts.up), with_limit(experts.activation, experts.limit)
        inner = gather(self.gated(x[order // routing.chosen], pair, function, bounds))
        [results] = self._matmuls(inner, (experts.down,), bounds)
        by_choice = torch.empty_like(results).index_copy_(0, order, results).view(*shares.shape, -1)
        # One by one, since a reduction's order may depend on the number of rows.
        return reduce(torch.add, (by_choice * shares[..., None]).unbind(dim=1))

    def output_rows(self, x: Tensor) -> Tensor:
        self._has_only_outputs = True
        return x[self.rows.outputs]

    def _matmuls(
        self, x: Tensor, matrices: tuple[Matrix, ...], bounds: Tensor | None = None
    ) -> list[Tensor]:
        results: list[Tensor] = []
        for weight in self.weights.groups[matrices]:
            widths = [matrix.outputs for matrix in weight.fused.matrices]
            results += self.kernels.linear(x, weight, bounds=bounds).split(widths, dim=1)
        return results

    def _transposed(self, x: Tensor, height: int, width: int) -> Tensor:
        """Transpose a grid of heads and round it to `dtype`, in one copy."""
        grid = x.reshape(height, width, -1).transpose(0, 1)
        return x.new_empty(grid.shape, dtype=self.dtype).copy_(grid)

    def _rotate_and_store(
        self,
        queries: Tensor | None,
        keys: Tensor,
        values: Tensor,
        layer: AttentionSpec,
        norms: HeadNorms,
    ) -> Tensor | None:
        rope = RopeTable(self.rope_tables[layer.rope], self.rows.rope_rows)
        cache = self.pages.kv_cache(layer)
        slots = self.rows.slots if window_reach(layer) is None else self.rows.window_slots
        return self.kernels.rotate_and_store(queries, keys, values, rope, cache, slots, norms)

    def _window_slots(self, back: int) -> Tensor:
        """Return the slots that lie `back` positions before the rows', or at position 0."""
        positions = (self.rows.positions - back).clamp(min=0)
        pages = self.lists[self.rows.window_lists + positions // PAGE_TOKENS]
        return pages * PAGE_TOKENS + positions % PAGE_TOKENS

    def _attention_metadata(
        self, layer: AttentionSpec | LatentAttention, from_anchor: bool = False
    ) -> AttentionMetadata:
        window, anchored, causal = None, False, True
        if isinstance(layer, AttentionSpec):
            window, anchored, causal = layer.window, layer.anchored, layer.causal
        rows, kept = self.rows, window_reach(layer) is None
        kind = layer.first, window, anchored, causal, kept, from_anchor
        if kind not in self._metadata:
            lasts = (rows.anchors - 1).clamp(min=0) if from_anchor else rows.positions
            firsts = lasts.clamp(max=layer.first)
            if window:
                edges = rows.starts if anchored else lasts
                firsts = firsts.maximum(edges + (1 - window))
            stops = lasts + 1 if causal else rows.stops
            segment = rows.rows_before, rows.rows_left, rows.displacements
            pages = rows.page_lists if kept else rows.window_lists, self.lists
            self._metadata[kind] = AttentionMetadata(firsts, stops, *segment, *pages)
        return self._metadata[kind]

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self.weights.vectors[vector] if vector else None
