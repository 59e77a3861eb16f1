"""Completes the CPU back end's `Ops` with those that use the KV cache."""

from functools import partial

import numpy as np

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.kernels import attention, delta_rule, latent_attention
from outrider.backends.cpu.kernels.head_tiles import tile_heads
from outrider.backends.cpu.kernels.indexer import PARTS, pooled_bytes, scratch_floats
from outrider.backends.cpu.kernels.kv_cache import (
    BEFORE_ANCHOR,
    PAGE_TABLE,
    POSITION,
    SEGMENT_FIRST,
    SEGMENT_LAST,
    WINDOW_TABLE,
    hidden_bytes,
)
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.recorder import Recorder, Tensor
from outrider.backends.cpu.state_memory import StateMemory
from outrider.backends.cpu.tape import Rows, Tape
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.models.ops import (
    AttentionSpec,
    DeltaRule,
    HiddenStateCache,
    Indexer,
    LatentAttention,
    Matrix,
    NgramHashes,
    Rope,
    SharedKvAttention,
    State,
    window_reach,
)
from outrider.system.arrays import FloatArray, ceil_div, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_HEAD_GRAIN = _ROW_GRAIN = 16
_RECURRENT_GRAIN = 64
_MERGE_GRAIN = 128
# With few KV heads the context is split, to give threads more to share. The number of splits
# decides the order of sums, so it may depend on the model and never on the machine.
_ATTENTION_ITEMS, _MAX_SPLITS = 32, 4


class StatefulRecorder(Recorder):
    def __init__(
        self, tape: Tape, weights: PackedWeights, batch: CpuBatchTables, memory: StateMemory
    ) -> None:
        super().__init__(tape, weights, batch)
        self._memory = memory

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> Tensor:
        batch, paging = self._batch, self._paging(hashes)
        work = Work(batch.rows.count, grain=_MERGE_GRAIN)
        self._tape.record("store_tokens", work, tokens=batch.tokens, **paging)
        indices = np.zeros((len(hashes.sizes), batch.rows.capacity), np.int64)
        self._tape.record(
            "hash_ngrams",
            work,
            multipliers=np.array(hashes.multipliers, np.int64),
            longest=len(hashes.multipliers),
            sizes=np.array(hashes.sizes, np.int64),
            heads_per_length=hashes.heads_per_length,
            boundary=hashes.boundary,
            out=indices,
            stride=batch.rows.capacity,
            **paging,
        )
        return self.concat(*map(partial(self._embed, table), indices, hashes.offsets))

    def rotate(self, x: Tensor, rope: Rope, head_size: int, shift: int = 0) -> Tensor:
        batch, heads, cos_sin = self._batch, x.width // head_size, self._batch.rope_table(rope)
        out = Rows.new("rotate", batch.rows, x.width)
        self._tape.record(
            "rotate",
            Work(batch.rows.count, heads, _MERGE_GRAIN),
            x=self.computed(x),
            heads=heads,
            size=head_size,
            shift=shift,
            rope_table=cos_sin,
            rotary_size=cos_sin.shape[1],
            row_table=batch.row_table,
            out=out,
        )
        return out

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, layer: AttentionSpec) -> Tensor:
        self.store(keys, values, layer)
        return self.attend_shared(queries, layer.over(layer), self._optional(layer.sinks))

    def store(self, keys: Tensor, values: Tensor, layer: AttentionSpec) -> None:
        batch, kv = self._batch, self._memory.format
        self._tape.record(
            f"store_kv_{kv.heads_name}",
            Work(batch.rows.count, layer.kv_heads, _HEAD_GRAIN),
            keys=self.computed(keys),
            values=self.computed(values),
            rows=batch.rows.count,
            scratch=self._tape.scratch(round_up(layer.head_size, BLOCK)),
            **self._heads(layer, layer.rope),
        )

    def attend_shared(
        self, queries: Tensor, shared_kv: SharedKvAttention, sinks: FloatArray | None = None
    ) -> Tensor:
        batch, kv, layer = self._batch, self._memory.format, shared_kv.kv_source
        horizon_word = POSITION if layer.causal else SEGMENT_LAST
        edge_word = SEGMENT_FIRST if layer.anchored else SEGMENT_LAST
        if shared_kv.anchored:
            batch.needs_anchor = True
            horizon_word = edge_word = BEFORE_ANCHOR
        splits = min(ceil_div(_ATTENTION_ITEMS, layer.kv_heads), _MAX_SPLITS)
        softmax_floats = attention.SOFTMAX_HEADER + round_up(layer.head_size, BLOCK)
        softmaxes = Rows.new("attend", batch.rows, shared_kv.heads * splits * softmax_floats)
        group = shared_kv.heads // layer.kv_heads
        head_bytes = kv.head_bytes(layer.head_size)
        scratch = attention.scratch_floats(kv.isa, group, softmax_floats, head_bytes)
        self._tape.record(
            f"attend_{kv.heads_name}",
            Work(batch.spans, layer.kv_heads * splits),
            queries=self.computed(queries),
            scale=shared_kv.scale,
            softcap=layer.softcap,
            window=min(layer.window or batch.capacity.positions, batch.capacity.positions),
            edge_word=edge_word,
            first_seen=layer.first,
            horizon_word=horizon_word,
            anchored=shared_kv.anchored,
            spans=batch.spans,
            span_table=batch.span_table,
            kv_heads=layer.kv_heads,
            group=group,
            splits=splits,
            out=softmaxes,
            softmax_floats=softmax_floats,
            scratch=self._tape.scratch(scratch),
            **self._heads(layer, shared_kv.rope),
        )
        return self._merge(softmaxes, shared_kv.heads, layer.head_size, splits, horizon_word, sinks)

    def select_positions(
        self,
        queries: Tensor,
        head_weights: Tensor | None,
        keys: Tensor,
        gates: Tensor | None,
        indexer: Indexer,
    ) -> Tensor:
        self.store_index_keys(keys, gates, indexer)
        batch, kv, positions = self._batch, self._memory.format, self._batch.capacity.positions
        ones = np.ones((batch.rows.capacity, round_up(indexer.heads, BLOCK)), np.float32)
        scores = Rows.new("score_pools", batch.rows, ceil_div(positions, indexer.pool_size))
        self._tape.record(
            f"score_pools_{kv.name}",
            Work(batch.rows.count, PARTS),
            queries=self.computed(queries),
            head_weights=self.computed(head_weights) if head_weights else ones,
            heads=indexer.heads,
            size=indexer.head_size,
            chosen=indexer.chosen_pools,
            rows=batch.rows.count,
            scratch=self._tape.scratch(scratch_floats(kv.isa, indexer)),
            out=scores,
            **self._pools(indexer),
        )
        out = Rows.new("select_pools", batch.rows, 1 + min(indexer.most_selected, positions))
        self._tape.record(
            "select_pools",
            Work(batch.rows.count),
            scores=scores,
            chosen=indexer.chosen_pools,
            pool_size=indexer.pool_size,
            row_table=batch.row_table,
            out=out,
        )
        return out

    def store_index_keys(self, keys: Tensor, gates: Tensor | None, indexer: Indexer) -> None:
        kv, size, pools = self._memory.format, indexer.head_size, self._pools(indexer)
        work = Work(self._batch.rows.count, grain=_ROW_GRAIN)
        if not (gates and indexer.gate_bias):
            self._tape.record(f"store_pool_keys_{kv.name}", work, x=self.computed(keys), **pools)
            return
        key_pages = self._memory.pages_of(indexer)[:, pooled_bytes(kv, indexer) :]
        gate_pages = key_pages[:, hidden_bytes(kv, size) :]
        for x, pool in (keys, key_pages), (gates, gate_pages):
            self._use_hidden_cache("store_hidden", indexer, size, x=self.computed(x), pool=pool)
        bias = self.weights.vector(indexer.gate_bias, total := indexer.gate_bias.size)[:total]
        self._tape.record(
            f"pool_keys_{kv.name}",
            work,
            keys=key_pages,
            gates=gate_pages,
            gate_bias=np.pad(bias.reshape(-1, size), ((0, 0), (0, -size % BLOCK))),
            **pools,
        )

    def attend_latent(
        self,
        queries: Tensor | None,
        latents: Tensor,
        selection: Tensor | None,
        layer: LatentAttention,
        key_queries: Tensor | None = None,
        keys: Tensor | None = None,
    ) -> Tensor:
        self.store_latents(latents, keys, layer)
        batch, kv, splits = self._batch, self._memory.format, _MAX_SPLITS
        width, key_width = round_up(layer.latent_size, BLOCK), round_up(layer.key_size, BLOCK)
        floats = layer.heads * splits * (attention.SOFTMAX_HEADER + width)
        softmaxes = Rows.new("attend", batch.rows, floats)
        self._tape.record(
            f"attend_latent_{kv.name}",
            Work(batch.rows.count, ceil_div(layer.heads, tile_heads(kv.isa)) * splits),
            queries=queries and self.computed(queries),
            key_queries=key_queries and self.computed(key_queries),
            selections=selection and self.computed(selection),
            scale=layer.scale,
            first_seen=layer.first,
            heads=layer.heads,
            size=layer.latent_size,
            width=width,
            key_size=layer.key_size,
            key_width=key_width,
            splits=splits,
            key_pool=self._memory.rows_of(layer)[1],
            scratch=self._tape.scratch(latent_attention.scratch_floats(kv.isa, width, key_width)),
            out=softmaxes,
            **self._paging(layer),
        )
        return self._merge(softmaxes, layer.heads, layer.latent_size, splits, POSITION, None)

    def store_latents(self, latents: Tensor, keys: Tensor | None, layer: LatentAttention) -> None:
        for x, pool in zip((latents, keys), self._memory.rows_of(layer), strict=True):
            if x:
                rows = self.computed(x)
                self._use_hidden_cache("store_hidden", layer, x.width, x=rows, pool=pool)

    def gated_delta_rule(
        self, x: Tensor, forgetting: Tensor, writing: Tensor, rule: DeltaRule
    ) -> Tensor:
        batch, memory, kv = self._batch, self._memory, self._memory.format
        batch.use(rule)
        variant = kv.name if rule.lower_bound is None else f"kda_{kv.name}"
        inputs: dict[str, Argument] = {
            "page_tables": batch.page_tables,
            "pool": memory.pages_of(rule),
            "key_heads": rule.key_heads,
            "value_heads": rule.value_heads,
            "key_size": rule.key_size,
            "value_size": rule.value_size,
        }
        self._tape.record(
            f"store_inputs_{variant}",
            Work(batch.rows.count, 2 * rule.key_heads + rule.value_heads + 1, _RECURRENT_GRAIN),
            x=self.computed(x),
            forgetting=self.computed(forgetting),
            writing=self.computed(writing),
            decay=self.weights.vector(rule.decay, rule.value_heads),
            forgetting_bias=self.weights.vector(rule.forgetting_bias, forgetting.width + BLOCK),
            lower_bound=rule.lower_bound,
            rows=batch.rows.count,
            row_table=batch.row_table,
            **inputs,
        )
        out = Rows.new("gated_delta_rule", batch.rows, rule.value_heads * rule.value_size)
        taps = self.weights.vector(rule.convolution, rule.convolution.size)
        self._tape.record(
            f"gated_delta_rule_{variant}",
            Work(batch.segments, rule.value_heads),
            segment_table=batch.segment_table,
            save_table=batch.save_table,
            checkpoints=memory.checkpoints_of(rule),
            taps=delta_rule.arranged_taps(kv.isa, rule, taps),
            length=rule.length,
            tiled=rule.tiled,
            out=out,
            scratch=self._tape.scratch(delta_rule.scratch_floats(kv.isa, rule)),
            **inputs,
        )
        return out

    def store_hidden(self, x: Tensor, hidden_cache: HiddenStateCache) -> None:
        self._use_hidden_cache("store_hidden", hidden_cache, hidden_cache.width, x=self.computed(x))

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> Rows:
        out = Rows.new("load_hidden", self._batch.rows, hidden_cache.width)
        self._use_hidden_cache("load_hidden", hidden_cache, hidden_cache.width, back=back, out=out)
        return out

    def _merge(
        self,
        softmaxes: Rows,
        heads: int,
        head_size: int,
        splits: int,
        horizon_word: int,
        sinks: FloatArray | None,
    ) -> Rows:
        out = Rows.new("merge_splits", self._batch.rows, heads * head_size)
        self._tape.record(
            "merge_splits",
            Work(self._batch.rows.count, heads, _MERGE_GRAIN),
            softmaxes=softmaxes,
            softmax_floats=softmaxes.width // (heads * splits),
            row_table=self._batch.row_table,
            horizon_word=horizon_word,
            heads=heads,
            head_size=head_size,
            splits=splits,
            sinks=sinks,
            out=out,
        )
        return out

    def _use_hidden_cache(
        self, kernel: str, state: State, size: int, **arguments: Argument | Rows
    ) -> None:
        self._tape.record(
            f"{kernel}_{self._memory.format.name}",
            Work(self._batch.rows.count, grain=_ROW_GRAIN),
            width=round_up(size, BLOCK),
            table_word=_table_word(state),
            **self._paging(state) | arguments,
        )

    def _paging(self, state: State) -> dict[str, Argument]:
        self._batch.use(state)
        return {
            "row_table": self._batch.row_table,
            "page_tables": self._batch.page_tables,
            "pool": self._memory.pages_of(state),
        }

    def _pools(self, indexer: Indexer) -> dict[str, Argument]:
        paging = self._paging(indexer)
        return {
            "pooled": paging.pop("pool"),
            "pool_size": indexer.pool_size,
            "width": round_up(indexer.head_size, BLOCK),
            **paging,
        }

    def _heads(self, layer: AttentionSpec, rope: Rope) -> dict[str, Argument]:
        cos_sin = self._batch.rope_table(rope)
        return self._paging(layer) | {
            "table_word": _table_word(layer),
            "rope_table": cos_sin,
            "rotary_size": cos_sin.shape[1],
            "head_bytes": self._memory.format.head_bytes(layer.head_size),
            "head_size": layer.head_size,
        }


def _table_word(state: State) -> int:
    return PAGE_TABLE if window_reach(state) is None else WINDOW_TABLE
