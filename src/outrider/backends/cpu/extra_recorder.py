"""Completes the CPU back end's `Ops` with MLA, the indexer and hashed n-grams."""

from functools import partial

import numpy as np

from outrider.backends.cpu.kernels import attention, latent_attention
from outrider.backends.cpu.kernels.head_tiles import tile_heads
from outrider.backends.cpu.kernels.indexer import PARTS, pooled_bytes, scratch_floats
from outrider.backends.cpu.kernels.kv_cache import (
    POSITION,
    hidden_bytes,
)
from outrider.backends.cpu.recorder import Tensor
from outrider.backends.cpu.stateful_recorder import MAX_SPLITS, StatefulRecorder
from outrider.backends.cpu.tape import Rows
from outrider.jit.kernel import Argument
from outrider.jit.thread_pool import Work
from outrider.models.specs import Indexer, LatentAttention, Matrix, NgramHashes, Rope
from outrider.system.arrays import ceil_div, round_up
from outrider.weights.blocks import BLOCK

# The least work that is worth handing to another core.
_ROW_GRAIN, _SMALL_GRAIN = 16, 128


class ExtraRecorder(StatefulRecorder):
    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> Tensor:
        batch, paging = self._batch, self._paging(hashes)
        work = Work(batch.rows.count, grain=_SMALL_GRAIN)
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
            Work(batch.rows.count, heads, _SMALL_GRAIN),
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
        batch, kv, splits = self._batch, self._memory.format, MAX_SPLITS
        width, key_width = round_up(layer.latent_size, BLOCK), round_up(layer.key_size, BLOCK)
        floats = layer.heads * splits * (attention.SOFTMAX_HEADER + width)
        softmaxes = Rows.new("attend", batch.rows, floats)
        self._tape.record(
            f"attend_latent_{kv.name}",
            Work(batch.rows.count, ceil_div(layer.heads, tile_heads(kv.isa)) * splits),
            queries=self.computed(queries) if queries else None,
            key_queries=self.computed(key_queries) if key_queries else None,
            selections=self.computed(selection) if selection else None,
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

    def _pools(self, indexer: Indexer) -> dict[str, Argument]:
        paging = self._paging(indexer)
        return {
            "pooled": paging.pop("pool"),
            "pool_size": indexer.pool_size,
            "width": round_up(indexer.head_size, BLOCK),
            **paging,
        }
