"""An `Ops` that runs a whole model's ops on one rank's shard.

A matmul's result stays split through attention, recurrence and activations, and is gathered only
when an op needs whole rows. That makes four gathers in a dense layer: the heads, the attention's
output, the MLP's middle and the MLP's output.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from outrider.backends.torch.parallel.split import Split
from outrider.models.ops import Ops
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
)

# A smaller shard would not fill a matmul's tile, and so would not repay its gather.
_LEAST_OUTPUTS = 8


@dataclass
class Sharded:
    """This rank's `data` of a tensor, which is whole if it has no `split`.

    `source` is the matrix whose outputs these features are, if they still are any's.
    `projection` is the one that they come from with no residual, and through at most a norm.
    """

    data: Any
    split: Split | None = None
    source: Matrix | None = None
    projection: Matrix | None = None

    def __post_init__(self) -> None:
        if self.split and self.split.is_whole:
            self.split = None


@dataclass
class ShardOps:
    """Runs on an `Inventory` as it is. `GatheringOps` adds the work on real tensors.

    Attributes:
        splits: The matrices that are not split evenly. Any choice gives the same result.
        wanted: Gains the split that would spare each matrix's result a gather.
        weights: Gains the split of each weight that is used, by its name.
        stored_as: Gains the whole model's name for each head's matrix, which a shard numbers anew.
        gathers: Gains the features that each gather takes from one rank, for one row.
    """

    ops: Ops[Any]
    rank: int
    ranks: int
    splits: Mapping[Matrix, Split]
    wanted: dict[Matrix, Split] = field(default_factory=dict)
    weights: dict[str, Split] = field(default_factory=dict)
    stored_as: dict[str, str] = field(default_factory=dict)
    gathers: list[int] = field(default_factory=list)

    def whole(self, x: Sharded) -> Any:
        """Return all of a value's features, which it then keeps for its other readers."""
        if x.split:
            x.data, x.split = self._gather(x.data, x.split), None
        return x.data

    def shard_of(self, matrix: Matrix) -> Matrix:
        split = self._split_of(matrix)
        self.weights |= {part.name: split for part in matrix.parts()}
        biases = Split.side_by_side(*[split] * (matrix.experts or 1)) if matrix.bias else split
        bias = matrix.bias and self._vector(matrix.bias, biases)
        return replace(matrix, outputs=split.share, bias=bias)

    def embed(self, table: Matrix) -> Sharded:
        # A table that is also a matmul's must stay split evenly, which `_embed` relies on.
        split = self.wanted.setdefault(table, self._split_of(table))
        shard = self.shard_of(table)
        return Sharded(self.ops.embed(shard) if split.is_whole else self._embed(shard, split))

    def embed_positions(self, table: Matrix, first: int) -> Sharded:
        return Sharded(self.ops.embed_positions(table, first))

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> Sharded:
        return Sharded(self.ops.embed_ngrams(table, hashes))

    def add(self, x: Sharded, y: Sharded) -> Sharded:
        split = y.split or x.split
        return Sharded(self.ops.add(self._part(x, split), self._part(y, split)), split)

    def scale(self, x: Sharded, factor: float) -> Sharded:
        return replace(x, data=self.ops.scale(x.data, factor))

    def multiply(self, x: Sharded, weight: Vector) -> Sharded:
        return Sharded(self.ops.multiply(self.whole(x), weight))

    def split(self, x: Sharded, count: int) -> Sequence[Sharded]:
        return [Sharded(part) for part in self.ops.split(self.whole(x), count)]

    def concat(self, *parts: Sharded) -> Sharded:
        return Sharded(self.ops.concat(*map(self.whole, parts)))

    def convolve(self, x: Sharded, deltas: Sharded, convolution: Convolution) -> Sharded:
        return Sharded(self.ops.convolve(self.whole(x), self.whole(deltas), convolution))

    def norm(self, x: Sharded, norm: Norm) -> Sharded:
        return Sharded(self.ops.norm(self.whole(x), norm), projection=x.projection)

    def norm_heads(self, x: Sharded, weight: Vector, epsilon: float) -> Sharded:
        if x.split and not x.split.keeps_together(weight.size):
            self.whole(x)
        return replace(x, data=self.ops.norm_heads(x.data, weight, epsilon))

    def rotate(self, x: Sharded, rope: Rope, head_size: int, shift: int = 0) -> Sharded:
        if x.split and not x.split.keeps_together(head_size):
            self.whole(x)
        return replace(x, data=self.ops.rotate(x.data, rope, head_size, shift))

    def activate(
        self,
        x: Sharded,
        function: Activation,
        times: Sharded | None = None,
        limit: float | None = None,
    ) -> Sharded:
        split = (times and times.split) or x.split
        factor = times and self._part(times, split)
        return Sharded(self.ops.activate(self._part(x, split), function, factor, limit), split)

    def linear(self, x: Sharded, matrix: Matrix, residual: Sharded | None = None) -> Sharded:
        split, inputs = self._split_of(matrix), self._inputs(x, matrix)
        added = residual and self._part(residual, split)
        result = self.ops.linear(inputs, self.shard_of(matrix), added)
        return Sharded(result, split, matrix, None if residual else matrix)

    def linears(self, x: Sharded, *matrices: Matrix) -> Sequence[Sharded]:
        results = self.ops.linears(self._inputs(x, *matrices), *map(self.shard_of, matrices))
        return [Sharded(y, self._split_of(m), m, m) for y, m in zip(results, matrices, strict=True)]

    def linear_heads(self, x: Sharded, matrix: Matrix) -> Sharded:
        heads = Split.even(matrix.experts, self.ranks)
        shard, [own] = replace(matrix, experts=heads.share), heads.ranges[self.rank]
        for part, head in zip(shard.parts(), own, strict=True):
            self.stored_as[part.name] = matrix.of_expert(head).name
        result = self.ops.linear_heads(self._part(x, heads.times(matrix.inputs)), shard)
        return Sharded(result, heads.times(matrix.outputs))

    def stream_coefficients(self, logits: Sharded, connection: HyperConnection) -> Sharded:
        return Sharded(self.ops.stream_coefficients(self._repeated(logits), connection))

    def read_streams(self, streams: Sharded, coefficients: Sharded, count: int) -> Sharded:
        return Sharded(self.ops.read_streams(self.whole(streams), coefficients.data, count))

    def write_streams(
        self, streams: Sharded, x: Sharded, coefficients: Sharded, count: int
    ) -> Sharded:
        operands = self.whole(streams), self.whole(x), coefficients.data
        return Sharded(self.ops.write_streams(*operands, count))

    def attend(
        self, queries: Sharded, keys: Sharded, values: Sharded, layer: AttentionSpec
    ) -> Sharded:
        split = self._heads(layer, layer.heads).times(layer.head_size)
        operands = self._part(queries, split), *self._keys_and_values(keys, values, layer)
        return Sharded(self.ops.attend(*operands, self._attention(layer)), split)

    def store(self, keys: Sharded, values: Sharded, layer: AttentionSpec) -> None:
        self.ops.store(*self._keys_and_values(keys, values, layer), self._attention(layer))

    def attend_shared(self, queries: Sharded, shared_kv: SharedKvAttention) -> Sharded:
        source = shared_kv.kv_source
        heads = self._heads(source, shared_kv.heads)
        shard = replace(shared_kv, kv_source=self._attention(source), heads=heads.share)
        split = heads.times(source.head_size)
        return Sharded(self.ops.attend_shared(self._part(queries, split), shard), split)

    def select_positions(
        self,
        queries: Sharded,
        head_weights: Sharded | None,
        keys: Sharded,
        gates: Sharded | None,
        indexer: Indexer,
    ) -> Sharded:
        operands = queries, head_weights, keys, gates
        own_queries, weights, own_keys, own_gates = (x and self._repeated(x) for x in operands)
        selection = self.ops.select_positions(own_queries, weights, own_keys, own_gates, indexer)
        return Sharded(selection)

    def store_index_keys(self, keys: Sharded, gates: Sharded | None, indexer: Indexer) -> None:
        self.ops.store_index_keys(self._repeated(keys), gates and self._repeated(gates), indexer)

    def attend_latent(
        self,
        queries: Sharded | None,
        latents: Sharded,
        selection: Sharded | None,
        layer: LatentAttention,
        key_queries: Sharded | None = None,
        keys: Sharded | None = None,
    ) -> Sharded:
        heads = Split.even(layer.heads, self.ranks)
        split = heads.times(layer.latent_size)
        result = self.ops.attend_latent(
            queries and self._part(queries, split),
            self._repeated(latents),
            selection and selection.data,
            replace(layer, heads=heads.share),
            key_queries and self._part(key_queries, heads.times(layer.key_size)),
            keys and self._repeated(keys),
        )
        return Sharded(result, split)

    def store_latents(self, latents: Sharded, keys: Sharded | None, layer: LatentAttention) -> None:
        shard = replace(layer, heads=Split.even(layer.heads, self.ranks).share)
        self.ops.store_latents(self._repeated(latents), keys and self._repeated(keys), shard)

    def gated_delta_rule(
        self, x: Sharded, forgetting: Sharded, writing: Sharded, rule: DeltaRule
    ) -> Sharded:
        key_heads = Split.even(rule.key_heads, self.ranks)
        group = rule.value_heads // rule.key_heads
        heads = Split.side_by_side(*[key_heads] * group) if rule.tiled else key_heads.times(group)
        keys, values = key_heads.times(rule.key_size), heads.times(rule.value_size)
        channels, decays = Split.side_by_side(keys, keys, values), heads.times(rule.decays_per_head)
        shard = replace(
            rule,
            key_heads=key_heads.share,
            value_heads=heads.share,
            convolution=self._vector(rule.convolution, channels.times(rule.length)),
            decay=self._vector(rule.decay, heads),
            forgetting_bias=self._vector(rule.forgetting_bias, decays),
        )
        inputs = self._part(x, channels), self._part(forgetting, decays), self._part(writing, heads)
        return Sharded(self.ops.gated_delta_rule(*inputs, shard), values)

    def store_hidden(self, x: Sharded, hidden_cache: HiddenStateCache) -> None:
        self.ops.store_hidden(self.whole(x), hidden_cache)

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> Sharded:
        return Sharded(self.ops.load_hidden(hidden_cache, back))

    def moe(self, x: Sharded, router_logits: Sharded, experts: Experts) -> Sharded:
        gate, up, down = map(self.shard_of, (experts.gate, experts.up, experts.down))
        shard, middle = replace(experts, gate=gate, up=up, down=down), self._split_of(experts.up)
        result = self._moe(self.whole(x), self.whole(router_logits), shard, middle)
        return Sharded(result, self._split_of(experts.down))

    def output_rows(self, x: Sharded) -> Sharded:
        return replace(x, data=self.ops.output_rows(x.data))

    def _split_of(self, matrix: Matrix) -> Split:
        # A router is small, and every rank needs all of its result.
        is_small = matrix.role == "sensitive" or matrix.outputs < _LEAST_OUTPUTS * self.ranks
        usual = Split.whole if is_small else Split.even
        return self.splits.get(matrix) or usual(matrix.outputs, self.ranks)

    def _part(self, x: Sharded, split: Split | None) -> Any:
        """Return this rank's features of a value, as `split` deals them out."""
        if split and x.source and x.source.outputs == split.width:
            self.wanted.setdefault(x.source, split)
        if not split or split.is_whole:
            return self.whole(x)
        return x.data if x.split == split else self._select(self.whole(x), split)

    def _repeated(self, x: Sharded) -> Any:
        """Return a value whose projection is cheaper to repeat on every rank than to gather."""
        if x.projection:
            self.wanted.setdefault(x.projection, Split.whole(x.projection.outputs, self.ranks))
        return self.whole(x)

    def _inputs(self, x: Sharded, *matrices: Matrix) -> Any:
        """Return a matmul's inputs. The first matrix of a low-rank pair is repeated."""
        first, widest = x.projection, max(matrix.outputs for matrix in matrices)
        is_low_rank = first and first.outputs < min(first.inputs, widest)
        return self._repeated(x) if is_low_rank else self.whole(x)

    def _vector(self, vector: Vector, split: Split) -> Vector:
        self.weights[vector.name] = split
        return replace(vector, size=split.share)

    def _heads(self, layer: AttentionSpec, heads: int) -> Split:
        """Keep all the query heads of a KV head together, since its kernel takes them as one."""
        return Split.even(layer.kv_heads, self.ranks).times(heads // layer.kv_heads)

    def _attention(self, layer: AttentionSpec) -> AttentionSpec:
        heads, kv_heads = self._heads(layer, layer.heads), self._heads(layer, layer.kv_heads)
        sinks = layer.sinks and self._vector(layer.sinks, heads)
        return replace(layer, heads=heads.share, kv_heads=kv_heads.share, sinks=sinks)

    def _keys_and_values(
        self, keys: Sharded, values: Sharded, layer: AttentionSpec
    ) -> tuple[Any, Any]:
        split = self._heads(layer, layer.kv_heads).times(layer.head_size)
        return self._part(keys, split), self._part(values, split)

    def _gather(self, data: Any, split: Split) -> Any:
        self.gathers.append(split.share)

    def _select(self, data: Any, split: Split) -> Any:
        return data

    def _embed(self, shard: Matrix, split: Split) -> Any:
        self.gathers.append(shard.inputs)
        return self.ops.embed(shard)

    def _moe(self, x: Any, router_logits: Any, shard: Experts, middle: Split) -> Any:
        self.gathers += [] if middle.is_whole else [middle.share * shard.routing.chosen]
        return self.ops.moe(x, router_logits, shard)
