"""Runs an encoder on the CPU, in passes of one layer over a limited number of rows.

A long text cannot go through the layers chunk by chunk, as in a decoder, since each token reads
all the others. So a *stage* takes some rows from one layer's attention up to the next one's, and
every row finishes a stage before any begins the next. No pass is long, however long the text is.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import cast

import numpy as np
from numpy.typing import NDArray

from outrider.backends.cpu.batch_tables import CpuBatchTables
from outrider.backends.cpu.encoder_recorder import EncoderRecorder
from outrider.backends.cpu.kernels import encoder as kernels
from outrider.backends.cpu.kernels.small_ops import STRIP
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.recorder import Pending, Tensor
from outrider.backends.cpu.tape import Arguments, Rows, Tape
from outrider.backends.model_runner import Capacity
from outrider.backends.pooling import PoolingInput, PoolingJob
from outrider.jit.thread_pool import Table, ThreadPool, Work
from outrider.models.ops import Ops
from outrider.models.pooling.encoder import Encoder
from outrider.models.rope import RopeConfig
from outrider.system.arrays import FloatArray, ceil_div, lazy_floats, round_up
from outrider.weights.blocks import BLOCK

_ROW_GRAIN = 16
_WIDEST_VECTOR = 16


def bytes_per_token(encoder: Encoder) -> int:
    """Count a token's hidden state and queries, and its keys and values in two layers."""
    heads = encoder.attention.heads * round_up(encoder.attention.head_size, _WIDEST_VECTOR)
    return 4 * (round_up(encoder.hidden_size, BLOCK) + 5 * heads)


class EncoderLane:
    """A `Lane` for batches of up to `tokens`, which it runs `rows` at a time."""

    def __init__(
        self, pool: ThreadPool, encoder: Encoder, weights: PackedWeights, tokens: int, rows: int
    ) -> None:
        self.tokens, self._pool, self._encoder, self._rows = tokens, pool, encoder, rows
        capacity = Capacity(rows=rows, positions=tokens, pages=0)
        self._batch = CpuBatchTables(capacity, encoder.vocab_size)
        self._spans = np.zeros(1, np.int64)
        self._span_table = np.zeros((rows, kernels.SPAN_WORDS), np.int64)
        self._token_of_row = np.zeros(rows, np.int64)
        self._hidden = lazy_floats(tokens, round_up(encoder.hidden_size, BLOCK))
        self._pitch = round_up(encoder.attention.head_size, pool.library.isa.lanes)
        self._tape = Tape(pool.threads)
        self._ops = EncoderRecorder(self._tape, weights, self._batch)
        self.stages = self._record()

    def run(self, texts: Sequence[PoolingInput]) -> PoolingJob:
        encoder, batch, lengths = self._encoder, self._batch, [len(text.tokens) for text in texts]
        tokens = np.concatenate([text.tokens for text in texts])
        positions = np.concatenate([self._positions(text) for text in texts])
        # The kernels trust their indices.
        is_too_long = len(tokens) > self.tokens or max(lengths) > encoder.max_positions
        if is_too_long or tokens.min() < 0 or tokens.max() >= encoder.vocab_size:
            raise ValueError("a batch is too long, or has a token that the model lacks")
        batch.fill_rope_tables(max(lengths))
        whole = [range(*pair) for pair in pairwise(accumulate(lengths, initial=0))]
        pooled = [own[t.pooled.start : t.pooled.stop] for own, t in zip(whole, texts, strict=True)]
        # The last stage is followed by no attention, so it needs only the rows that are pooled.
        every, last = self._chunks(whole, whole), self._chunks(whole, pooled)
        for number, stage in enumerate(self.stages):
            for own, spans in last if stage is self.stages[-1] else every:
                if not number:
                    batch.tokens[: len(own)] = tokens[own]
                batch.positions[: len(own)] = positions[own]
                self._ops.set_rows(len(own))
                self._token_of_row[: len(own)] = own
                self._spans[0], self._span_table[: len(spans)] = len(spans), spans
                self._pool.replay(stage)
                yield
        states = self._hidden[:, : encoder.hidden_size]
        return [states[own.start : own.stop].sum(axis=0) / np.float32(len(own)) for own in pooled]

    def _positions(self, text: PoolingInput) -> NDArray[np.int64]:
        positions = np.arange(len(text.tokens))
        if text.second is not None and self._encoder.token_types > 1:
            positions[text.second :] += self._encoder.max_positions
        return positions

    def _chunks(
        self, texts: Sequence[range], wanted: Sequence[range]
    ) -> list[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Deal the `wanted` tokens of each text into passes. Return each one's tokens and spans."""
        most = min(kernels.span_rows(self._pool.library.isa), self._rows)
        chunks: list[tuple[list[int], list[tuple[int, ...]]]] = [([], [])]
        for text, own in zip(texts, wanted, strict=True):
            for span in (own[first : first + most] for first in range(0, len(own), most)):
                if len(chunks[-1][0]) + len(span) > self._rows:
                    chunks.append(([], []))
                tokens, spans = chunks[-1]
                spans.append((len(tokens), len(span), text.start, len(text)))
                tokens += span
        return [(np.array(tokens), np.array(spans)) for tokens, spans in chunks]

    def _record(self) -> list[Table]:
        encoder, ops = self._encoder, cast(Ops[Tensor], self._ops)  # It needs no stateful op.
        heads, size = encoder.attention.heads, encoder.attention.head_size
        # A stage still reads one layer's keys and values while it writes the next layer's.
        queries, *buffers = lazy_floats(5, heads, self.tokens * self._pitch)
        x, ends = encoder.embed(ops), [0]
        ropes = encoder.attention.rope, encoder.attention.rope, None
        for layer in encoder.layers:
            memory = queries, *(buffers[2:] if layer.number % 2 else buffers[:2])
            self._store_hidden(x)
            for each, out, rope in zip(encoder.project(ops, layer, x), memory, ropes, strict=True):
                self._store(each, heads, size, self._pitch, out, rope)
            ends.append(len(self._tape))
            x = encoder.finish(ops, layer, self._attend(*memory), self._load_hidden())
        self._store_hidden(x)
        calls, _ = self._tape.finish(self._ops.computed(x))
        return [Table(self._pool, calls[start:stop]) for start, stop in pairwise([*ends, None])]

    def _store(
        self,
        x: Tensor,
        heads: int,
        size: int,
        pitch: int,
        out: FloatArray,
        rope: RopeConfig | None = None,
    ) -> None:
        rotation: Arguments = {}
        if rope:
            table = self._batch.rope_table(rope.for_ops)
            rotation = {"positions": self._batch.positions, "rope_table": table}
        self._tape.record(
            "store_rotated_heads" if rope else "store_heads",
            Work(self._batch.rows.count, grain=_ROW_GRAIN),
            x=self._ops.computed(x),
            tokens=self._token_of_row,
            heads=heads,
            size=size,
            pitch=pitch,
            out=out,
            **rotation,
        )

    def _store_hidden(self, x: Tensor) -> None:
        width = self._hidden.shape[1]
        self._store(x, 1, width, width, self._hidden)

    def _load_hidden(self) -> Pending:
        rows, width = self._batch.rows, self._encoder.hidden_size
        source: Arguments = {"x": self._hidden, "sources": self._token_of_row}
        work = Work(rows.count, ceil_div(width, STRIP), _ROW_GRAIN)
        return Pending("gather", rows, width, work, {**source, "factor": 1.0, "weight": None})

    def _attend(self, queries: FloatArray, keys: FloatArray, values: FloatArray) -> Rows:
        attention, isa = self._encoder.attention, self._pool.library.isa
        out = Rows.new("attend_to_text", self._batch.rows, self._encoder.hidden_size)
        self._tape.record(
            "attend_to_text",
            Work(self._spans, attention.heads),
            queries=queries,
            keys=keys,
            values=values,
            size=attention.head_size,
            pitch=self._pitch,
            scale=attention.scale or attention.head_size**-0.5,
            tokens=self._token_of_row,
            spans=self._spans,
            span_table=self._span_table,
            scratch=self._tape.scratch(kernels.scratch_floats(isa, self._pitch)),
            out=out,
        )
        return out
