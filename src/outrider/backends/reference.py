"""The slow and obvious back end, in NumPy. The fast ones are checked against it."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.core import noise
from outrider.core.arrays import FloatArray
from outrider.core.batch import PAGE_TOKENS, Batch, Segment
from outrider.core.ops import (
    Activation,
    Architecture,
    Attention,
    Convolution,
    Experts,
    Matrix,
    Memo,
    Norm,
    Routing,
    Vector,
)
from outrider.weights.tensor import StoredTensor

_ACTIVATIONS: dict[Activation, Callable[[FloatArray], ArrayLike]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


class ReferenceProgram:
    """Runs the stored weights in float32, one segment at a time. A tensor is [rows, features]."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> None:
        self._architecture = architecture
        self._weight = cache(lambda name: tensors[name].floats())
        self._stored: dict[tuple[Hashable, int, int], FloatArray] = {}
        self._touched: dict[Experts, set[int]] = {}
        self._segment, self._positions = Segment((), 0, (), 0), range(0)

    def run(self, batch: Batch) -> FloatArray:
        logits, self._touched = [], {}
        for segment in batch:
            self._segment = segment
            self._positions = range(segment.start, segment.start + len(segment.tokens))
            logits.append(self._architecture.forward(self)[len(segment.tokens) - segment.outputs :])
        return np.vstack(logits, dtype=np.float32)

    def experts_touched(self) -> float:
        return sum(map(len, self._touched.values())) / max(len(self._touched), 1)

    def copy_page(self, source: int, destination: int) -> None:
        held = [(slot, entry) for slot, entry in self._stored.items() if slot[1] == source]
        self._stored |= {(layer, destination, at): entry for (layer, _, at), entry in held}

    def discard_pages(self, pages: Collection[int]) -> None:
        self._stored = {slot: entry for slot, entry in self._stored.items() if slot[1] not in pages}

    def embed(self, table: Matrix) -> FloatArray:
        return np.asarray(self._weight(table.name)[list(self._segment.tokens)])

    def embed_positions(self, table: Matrix, first: int) -> FloatArray:
        return np.asarray(self._weight(table.name)[first + np.array(self._positions)])

    def add(self, x: FloatArray, y: FloatArray) -> FloatArray:
        return x + y

    def scale(self, x: FloatArray, factor: float) -> FloatArray:
        return x * np.float32(factor)

    def concat(self, *parts: FloatArray) -> FloatArray:
        return np.hstack(parts)

    def convolve(self, x: FloatArray, deltas: FloatArray, convolution: Convolution) -> FloatArray:
        base = self._weight(convolution.base.name).reshape(convolution.length, -1)
        weights = base + deltas.repeat(convolution.group_size, axis=1).reshape(len(x), *base.shape)
        y = np.zeros_like(x)
        for back in range(min(convolution.length, len(x))):
            y[back:] += weights[back:, back] * x[: len(x) - back]
        return y

    def norm(self, x: FloatArray, norm: Norm) -> FloatArray:
        x = x - x.mean(axis=1, keepdims=True) if norm.centered else x
        y = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + norm.epsilon)
        return np.asarray(y * self._weight(norm.weight.name) + self._bias(norm.bias))

    def norm_heads(self, x: FloatArray, weight: Vector, epsilon: float) -> FloatArray:
        return self.norm(x.reshape(-1, weight.size), Norm(weight, epsilon)).reshape(x.shape)

    def activate(
        self, x: FloatArray, function: Activation, times: FloatArray | None = None
    ) -> FloatArray:
        y = np.asarray(_ACTIVATIONS[function](x), np.float32)
        return y if times is None else y * times

    def linear(
        self, x: FloatArray, matrix: Matrix, residual: FloatArray | None = None
    ) -> FloatArray:
        y: FloatArray = x @ self._weight(matrix.name).T + self._bias(matrix.bias)
        return y if residual is None else y + residual

    def linears(self, x: FloatArray, *matrices: Matrix) -> Sequence[FloatArray]:
        return [self.linear(x, matrix) for matrix in matrices]

    def attend(
        self, queries: FloatArray, keys: FloatArray, values: FloatArray, layer: Attention
    ) -> FloatArray:
        self.store(keys, values, layer)
        rows = zip(queries, self._positions, strict=True)
        return np.array([self._attend_from(position, query, layer) for query, position in rows])

    def store(self, keys: FloatArray, values: FloatArray, layer: Attention) -> None:
        for key, value, position in zip(keys, values, self._positions, strict=True):
            entry = _rotate(key, position, layer), value.reshape(layer.kv_heads, -1)
            self._stored[self._slot(layer.layer, position)] = np.array(entry)

    def keep(self, x: FloatArray, memo: Memo) -> None:
        for row, position in zip(x, self._positions, strict=True):
            self._stored[self._slot(memo, position)] = row

    def recall(self, memo: Memo) -> FloatArray:
        none = np.zeros(memo.width, np.float32)
        return np.array(
            [self._stored[self._slot(memo, p - 1)] if p else none for p in self._positions]
        )

    def mix_experts(self, x: FloatArray, router_logits: FloatArray, experts: Experts) -> FloatArray:
        total = np.zeros_like(x)
        for row, logits in enumerate(router_logits):
            for expert, weight in route(logits, self._bias(experts.bias), experts.routing):
                self._touched.setdefault(experts, set()).add(expert)
                gate, up, down = (
                    m.of_expert(expert) for m in (experts.gate, experts.up, experts.down)
                )
                gates, ups = self.linears(x[row], gate, up)
                total[row] += weight * self.linear(
                    self.activate(gates, experts.activation, ups), down
                )
        return total

    def output_rows(self, x: FloatArray) -> FloatArray:
        return x

    def _attend_from(self, position: int, query: FloatArray, layer: Attention) -> FloatArray:
        earliest = min(layer.first, position)
        if layer.window:
            edge = self._positions.start if layer.anchored else position
            earliest = max(earliest, edge + 1 - layer.window)
        visible = range(earliest, position + 1 if layer.causal else self._positions.stop)
        past = np.array([self._stored[self._slot(layer.layer, each)] for each in visible])
        past = past.repeat(layer.heads // layer.kv_heads, axis=2)

        scores = np.einsum("hd,phd->hp", _rotate(query, position, layer), past[:, 0])
        weights = np.exp((scores - scores.max(axis=1, keepdims=True)) * layer.scale)
        weights /= weights.sum(axis=1, keepdims=True)
        return np.ravel(np.einsum("hp,phd->hd", weights, past[:, 1]))

    def _bias(self, bias: Vector | None) -> FloatArray:
        return self._weight(bias.name) if bias else np.zeros(1, np.float32)

    def _slot(self, owner: Hashable, position: int) -> tuple[Hashable, int, int]:
        return owner, self._segment.pages[position // PAGE_TOKENS], position % PAGE_TOKENS


def _rotate(x: FloatArray, position: int, layer: Attention) -> FloatArray:
    angles = np.array(layer.rotation.frequencies, np.float32) * position
    cos, sin = (layer.rotation.amplitude * wave(angles) for wave in (np.cos, np.sin))
    heads, half = x.reshape(-1, layer.head_size), len(angles)
    first, second, rest = np.split(heads, [half, 2 * half], axis=1)
    return np.hstack([first * cos - second * sin, second * cos + first * sin, rest])


def _sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def route(logits: FloatArray, bias: FloatArray, routing: Routing) -> list[tuple[int, float]]:
    """The chosen experts, with their weights."""
    if routing.scoring == "softmax":
        scores = np.exp(logits - np.logaddexp.reduce(logits))
    else:
        scores = _sigmoid(logits)
    merits = (scores + bias).reshape(routing.groups, -1)
    best_groups = np.argsort(-np.sort(merits)[:, -2:].sum(axis=1), kind="stable")
    merits[best_groups[routing.chosen_groups :]] = -np.inf
    chosen = np.argsort(-merits.ravel(), kind="stable")[: routing.chosen]
    weights = scores[chosen] / (scores[chosen].sum() + 1e-20 if routing.normalized else 1)
    return list(zip(chosen.tolist(), (weights * routing.scale).tolist(), strict=True))


def draw(logits: FloatArray, temperature: float, floor: float, key: int) -> int:
    scores = logits + temperature * gumbel(key, len(logits))
    return int(np.argmax(np.where(logits >= floor, scores, -np.inf)))


def gumbel(key: int, count: int) -> NDArray[np.float64]:
    tokens = np.arange(count, dtype=np.uint32)
    bits = _mix(_mix(tokens ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    uniform = ((bits >> (32 - noise.UNIFORM_BITS)) + 0.5) / 2**noise.UNIFORM_BITS
    return np.asarray(-np.log(-np.log1p(-np.minimum(uniform, noise.LARGEST_UNIFORM))))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in zip(noise.MIX_SHIFTS, (*noise.MIX_MULTIPLIERS, 1), strict=True):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits
