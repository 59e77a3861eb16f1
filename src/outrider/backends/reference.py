"""The slow and obvious back end, in NumPy. The fast ones are checked against it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from outrider.core import noise
from outrider.core.arrays import FloatArray
from outrider.core.batch import PAGE_TOKENS, Batch
from outrider.core.ops import Architecture, Attention, Matrix, Vector
from outrider.weights.tensor import StoredTensor


class ReferenceProgram:
    """Runs the stored weights in float32, one token at a time, so that no row sees another."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> None:
        self._architecture = architecture
        self._weight = cache(lambda name: tensors[name].floats())
        self._stored: dict[tuple[int, int, int], tuple[FloatArray, FloatArray]] = {}
        self._token = self._position = 0
        self._pages: Sequence[int] = ()

    def run(self, batch: Batch) -> FloatArray:
        logits = []
        for segment in batch:
            self._pages = segment.pages
            for offset, self._token in enumerate(segment.tokens):
                self._position = segment.start + offset
                row = self._architecture.forward(self)
                if offset >= len(segment.tokens) - segment.outputs:
                    logits.append(row)
        return np.array(logits, np.float32).reshape(-1, self._architecture.vocab_size)

    def copy_page(self, source: int, destination: int) -> None:
        held = [(slot, entry) for slot, entry in self._stored.items() if slot[1] == source]
        self._stored |= {(layer, destination, at): entry for (layer, _, at), entry in held}

    def discard_pages(self, pages: Collection[int]) -> None:
        self._stored = {slot: entry for slot, entry in self._stored.items() if slot[1] not in pages}

    def embed(self, table: Matrix) -> FloatArray:
        return np.asarray(self._weight(table.name)[self._token])

    def rms_norm(self, x: FloatArray, weight: Vector, epsilon: float) -> FloatArray:
        return np.asarray(x / np.sqrt(np.mean(x * x) + epsilon) * self._weight(weight.name))

    def linear(
        self, x: FloatArray, matrix: Matrix, residual: FloatArray | None = None
    ) -> FloatArray:
        y = self._weight(matrix.name) @ x
        if matrix.bias:
            y = y + self._weight(matrix.bias.name)
        return y if residual is None else y + residual

    def linears(self, x: FloatArray, *matrices: Matrix) -> Sequence[FloatArray]:
        return [self.linear(x, matrix) for matrix in matrices]

    def attend(
        self, queries: FloatArray, keys: FloatArray, values: FloatArray, layer: Attention
    ) -> FloatArray:
        entry = self._rotate(keys, layer), values.reshape(layer.kv_heads, -1)
        self._stored[self._slot(layer, self._position)] = entry
        past = np.array([self._stored[self._slot(layer, p)] for p in range(self._position + 1)])
        past = past.repeat(layer.heads // layer.kv_heads, axis=2)

        scores = np.einsum("hd,phd->hp", self._rotate(queries, layer), past[:, 0])
        weights = np.exp((scores - scores.max(axis=1, keepdims=True)) * layer.head_size**-0.5)
        weights /= weights.sum(axis=1, keepdims=True)
        return np.ravel(np.einsum("hp,phd->hd", weights, past[:, 1]))

    def swiglu(self, gate: FloatArray, up: FloatArray) -> FloatArray:
        return np.asarray(gate * np.exp(-np.logaddexp(0, -gate)) * up)

    def output_rows(self, x: FloatArray) -> FloatArray:
        return x

    def _slot(self, layer: Attention, position: int) -> tuple[int, int, int]:
        return layer.layer, self._pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    def _rotate(self, x: FloatArray, layer: Attention) -> FloatArray:
        angles = np.array(layer.rope_frequencies, np.float32) * self._position
        cos, sin = np.cos(angles), np.sin(angles)
        first, second = np.split(x.reshape(-1, layer.head_size), 2, axis=1)
        return np.hstack([first * cos - second * sin, second * cos + first * sin])


def draw(logits: FloatArray, temperature: float, floor: float, key: int) -> int:
    tokens = np.arange(len(logits), dtype=np.uint32)
    bits = _mix(_mix(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    uniform = ((bits >> (32 - noise.UNIFORM_BITS)) + 0.5) / 2**noise.UNIFORM_BITS
    gumbel = -np.log(-np.log1p(-np.minimum(uniform, noise.LARGEST_UNIFORM)))
    return int(np.argmax(np.where(logits >= floor, logits + temperature * gumbel, -np.inf)))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in zip(noise.MIX_SHIFTS, (*noise.MIX_MULTIPLIERS, 1), strict=True):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits
