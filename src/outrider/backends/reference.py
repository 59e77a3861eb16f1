"""The slow and obvious back end, in NumPy. The fast ones are checked against it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from outrider.api.config import PAGE_TOKENS
from outrider.backends import noise
from outrider.backends.host_sampling import sample_on_host
from outrider.backends.model_runner import ModelRunner, Slot
from outrider.backends.step import Segment, StepInput, StepOutput
from outrider.models.adapters import AdapterWeights
from outrider.models.ops import Architecture
from outrider.models.specs import (
    GLU_CAP,
    GLU_SHARPNESS,
    LEAST_SQUARE,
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
    Routing,
    SharedKvAttention,
    State,
    Vector,
    window_reach,
)
from outrider.system.arrays import FloatArray
from outrider.weights.tensor import StoredTensor

_ACTIVATIONS: dict[Activation, Callable[[NDArray[Any]], ArrayLike]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: _sigmoid(x),
    "tanh": np.tanh,
    "identity": lambda x: x,
    "root_sigmoid": lambda x: _sigmoid(np.sign(x) * np.sqrt(np.maximum(abs(x), LEAST_SQUARE))),
    "capped_glu": lambda x: (
        np.minimum(x, GLU_CAP) * _sigmoid(GLU_SHARPNESS * np.minimum(x, GLU_CAP))
    ),
}


class _Entry(NamedTuple):
    windowed: bool
    page: int
    place: int
    owner: State


class ReferenceRunner(ModelRunner):
    """Runs the stored weights in float32, one segment at a time. A tensor is [rows, features]."""

    def __init__(self, architecture: Architecture, tensors: Mapping[str, StoredTensor]) -> None:
        self._architecture = architecture
        self._weight = cache(lambda name: tensors[name].floats())
        self._stored: dict[_Entry, FloatArray] = {}
        self._state_checkpoints: dict[tuple[DeltaRule, int], FloatArray] = {}
        self._touched: dict[Experts, set[int]] = {}
        self._segment, self._positions = Segment((), 0, (), 0), range(0)
        self._tokens: list[int] = []
        self._leaf_stored_at: int | None = None
        self._adapters: list[AdapterWeights] = []

    def execute_model(self, step: StepInput) -> StepOutput:
        rows, self._touched = [], {}
        for segment in step.segments:
            self._segment, stop = segment, segment.chain_stop
            own = [self._run(segment.start, segment.tokens[: stop - segment.start])]
            for stored_at, position in enumerate(segment.leaves, start=stop):
                own.append(
                    self._run(position, [segment.tokens[stored_at - segment.start]], stored_at)
                )
            rows.append(np.vstack(own)[len(segment.tokens) - segment.outputs :])
        touched = sum(map(len, self._touched.values())) / max(len(self._touched), 1)
        return StepOutput(sample_on_host(step, np.vstack(rows, dtype=np.float32), draw), touched)

    def copy_page(self, source: int, destination: int) -> None:
        self._copy(False, source, destination)

    def copy_window_page(self, source: int, destination: int) -> None:
        self._copy(True, source, destination)

    def copy_slot(self, source: Slot, destination: Slot) -> None:
        for (windowed, page, place, owner), x in list(self._stored.items()):
            if (page, place) == (source.window_page if windowed else source.page, source.place):
                page = destination.window_page if windowed else destination.page
                self._stored[_Entry(windowed, page, destination.place, owner)] = x

    def discard_pages(self, pages: Collection[int]) -> None:
        self._stored = {s: x for s, x in self._stored.items() if s.windowed or s.page not in pages}

    def add_adapter(self, weights: AdapterWeights) -> None:
        self._adapters.append(weights)

    def embed(self, table: Matrix) -> FloatArray:
        return np.asarray(self._weight(table.name)[self._tokens])

    def embed_positions(self, table: Matrix, first: int) -> FloatArray:
        return np.asarray(self._weight(table.name)[first + np.array(self._positions)])

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> FloatArray:
        self._store_rows(np.array(self._tokens), hashes)
        rows = []
        for position, token in zip(self._positions, self._tokens, strict=True):
            mixed, is_hidden, by_length = token * hashes.multipliers[0], False, []
            for back, multiplier in enumerate(hashes.multipliers[1:], start=1):
                is_hidden = is_hidden or back > position
                if not is_hidden:
                    token = int(self._stored[self._entry(hashes, position - back)])
                    is_hidden = token == hashes.boundary
                mixed ^= (hashes.boundary if is_hidden else token) * multiplier
                by_length.append(mixed)
            rows.append(
                np.repeat(by_length, hashes.heads_per_length) % hashes.sizes + hashes.offsets
            )
        return np.asarray(self._weight(table.name)[np.array(rows)]).reshape(len(rows), -1)

    def add(self, x: FloatArray, y: FloatArray) -> FloatArray:
        return x + y

    def scale(self, x: FloatArray, factor: float) -> FloatArray:
        return x * np.float32(factor)

    def multiply(self, x: FloatArray, weight: Vector) -> FloatArray:
        return np.asarray(x * self._weight(weight.name))

    def split(self, x: FloatArray, count: int) -> Sequence[FloatArray]:
        return np.hsplit(x, count)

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

    def rotate(self, x: FloatArray, rope: Rope, head_size: int, shift: int = 0) -> FloatArray:
        rows = zip(x.reshape(len(x), -1, head_size), self._positions, strict=True)
        turned = [_rotate(heads, max(p + shift, 0), rope, self._segment.short) for heads, p in rows]
        return np.reshape(turned, x.shape)

    def activate(
        self,
        x: FloatArray,
        function: Activation,
        times: FloatArray | None = None,
        limit: float | None = None,
    ) -> FloatArray:
        if limit is not None:
            x, times = np.minimum(x, limit), None if times is None else times.clip(-limit, limit)
        y = np.asarray(_ACTIVATIONS[function](x), np.float32)
        if times is not None and function == "capped_glu":
            times = times.clip(-GLU_CAP, GLU_CAP) + 1
        return y if times is None else y * times

    def linear(
        self, x: FloatArray, matrix: Matrix, residual: FloatArray | None = None
    ) -> FloatArray:
        y: FloatArray = x @ self._weight(matrix.name).T + self._bias(matrix.bias)
        for id_, scale in self._segment.adapters:
            if pair := self._adapters[id_].get(matrix):
                y += scale * (x @ pair.a.T @ pair.b.T)
        return y if residual is None else y + residual

    def linears(self, x: FloatArray, *matrices: Matrix) -> Sequence[FloatArray]:
        return [self.linear(x, matrix) for matrix in matrices]

    def linear_heads(self, x: FloatArray, matrix: Matrix) -> FloatArray:
        return np.hstack(list(map(self.linear, self.split(x, matrix.experts), matrix.parts())))

    def stream_coefficients(self, logits: FloatArray, connection: HyperConnection) -> FloatArray:
        count, epsilon = connection.streams, connection.epsilon
        scales = self._weight(connection.scales.name).repeat([count, count, count * count])
        pre, post, mix = _coefficients(logits * scales + self._weight(connection.base.name), count)
        mix = _softmax(mix, axis=2) + epsilon
        for axis in ([2, 1] * connection.iterations)[1:]:
            mix /= mix.sum(axis, keepdims=True) + epsilon
        return np.hstack([_sigmoid(pre) + epsilon, 2 * _sigmoid(post), mix.reshape(len(mix), -1)])

    def read_streams(self, streams: FloatArray, coefficients: FloatArray, count: int) -> FloatArray:
        pre, _, _ = _coefficients(coefficients, count)
        return np.asarray(np.einsum("ri,rid->rd", pre, streams.reshape(len(streams), count, -1)))

    def write_streams(
        self, streams: FloatArray, x: FloatArray, coefficients: FloatArray, count: int
    ) -> FloatArray:
        _, post, mix = _coefficients(coefficients, count)
        mixed = np.einsum("rij,rid->rjd", mix, streams.reshape(len(streams), count, -1))
        return np.asarray(post[:, :, None] * x[:, None] + mixed).reshape(streams.shape)

    def attend(
        self, queries: FloatArray, keys: FloatArray, values: FloatArray, layer: AttentionSpec
    ) -> FloatArray:
        self.store(keys, values, layer)
        return self._attend(queries, layer.over(layer), layer.sinks)

    def store(self, keys: FloatArray, values: FloatArray, layer: AttentionSpec) -> None:
        shape = len(keys), layer.kv_heads, layer.head_size
        rows = zip(keys.reshape(shape), values.reshape(shape), self._positions, strict=True)
        for key, value, position in rows:
            entry = _rotate(key, position, layer.rope, self._segment.short), value
            self._stored[self._entry(layer, position)] = np.array(entry)

    def attend_shared(self, queries: FloatArray, shared_kv: SharedKvAttention) -> FloatArray:
        return self._attend(queries, shared_kv, None)

    def select_positions(
        self,
        queries: FloatArray,
        head_weights: FloatArray | None,
        keys: FloatArray,
        gates: FloatArray | None,
        indexer: Indexer,
    ) -> FloatArray:
        """Return a mask over the positions: 0 where one is selected, and minus infinity if not."""
        self.store_index_keys(keys, gates, indexer)
        size, stop = indexer.pool_size, self._positions.stop
        cached = self._load_rows(indexer, stop)[: stop - stop % size]
        pools = cached.reshape(-1, size, cached.shape[1])
        pool_keys = pools[:, -1]
        if indexer.gate_bias:
            keys, gates = np.split(pools, 2, axis=2)
            bias = self._weight(indexer.gate_bias.name).reshape(size, -1)
            pool_keys = np.sum(_softmax(gates + bias, axis=1) * keys, axis=1)
        mask = np.full((len(queries), stop), -np.inf, np.float32)
        for row, position in enumerate(self._positions):
            complete = (position + 1) // size
            # A matmul might round two equal pools differently, and so break their tie.
            products = pool_keys[:complete, None] * queries[row].reshape(indexer.heads, -1)
            weights = 1 if head_weights is None else head_weights[row]
            scores = np.sum(weights * np.maximum(products.sum(axis=2), 0), axis=1)
            for pool in np.argsort(-scores, kind="stable")[: indexer.chosen_pools]:
                mask[row, pool * size : (pool + 1) * size] = 0
            mask[row, complete * size : position + 1] = 0
        return mask

    def store_index_keys(
        self, keys: FloatArray, gates: FloatArray | None, indexer: Indexer
    ) -> None:
        self._store_rows(keys if gates is None else np.hstack([keys, gates]), indexer)

    def attend_latent(
        self,
        queries: FloatArray | None,
        latents: FloatArray,
        selection: FloatArray | None,
        layer: LatentAttention,
        key_queries: FloatArray | None = None,
        keys: FloatArray | None = None,
    ) -> FloatArray:
        self.store_latents(latents, keys, layer)
        cached, results = self._load_rows(layer, self._positions.stop), []
        for row, position in enumerate(self._positions):
            seen = np.arange(min(layer.first, position), position + 1)
            if selection is not None:
                seen = seen[selection[row, seen] == 0]
            parts = np.hsplit(cached[seen], [layer.latent_size])
            pairs = zip((queries, key_queries), parts, strict=True)
            products = [x[row].reshape(layer.heads, -1) @ y.T for x, y in pairs if x is not None]
            results.append(np.ravel(_softmax(np.sum(products, 0) * layer.scale, axis=1) @ parts[0]))
        return np.array(results)

    def store_latents(
        self, latents: FloatArray, keys: FloatArray | None, layer: LatentAttention
    ) -> None:
        self._store_rows(latents if keys is None else np.hstack([latents, keys]), layer)

    def gated_delta_rule(
        self, x: FloatArray, forgetting: FloatArray, writing: FloatArray, rule: DeltaRule
    ) -> FloatArray:
        self._store_rows(np.hstack([x, forgetting, writing]), rule)
        first, results = 0, []
        state = np.zeros((rule.value_heads, rule.key_size, rule.value_size), np.float32)
        if resumes := self._segment.resumes:
            first, state = resumes.position, self._state_checkpoints[rule, resumes.slot]
        saves = {each.position: each.slot for each in self._segment.saves}
        for position in range(first, self._positions.stop):
            state, result = self._recur_once(state, position, rule)
            results.append(result)
            if position + 1 in saves:
                self._state_checkpoints[rule, saves[position + 1]] = state
        return np.array(results[-len(x) :], np.float32)

    def store_hidden(self, x: FloatArray, hidden_cache: HiddenStateCache) -> None:
        self._store_rows(x, hidden_cache)

    def load_hidden(self, hidden_cache: HiddenStateCache, back: int = 1) -> FloatArray:
        none = np.zeros(hidden_cache.width, np.float32)
        earlier = (position - back for position in self._positions)
        return np.array(
            [none if p < 0 else self._stored[self._entry(hidden_cache, p)] for p in earlier]
        )

    def moe(self, x: FloatArray, router_logits: FloatArray, experts: Experts) -> FloatArray:
        total = np.zeros_like(x)
        for row, logits in enumerate(router_logits):
            for expert, weight in route(logits, self._bias(experts.bias), experts.routing):
                self._touched.setdefault(experts, set()).add(expert)
                gates, ups = (
                    self._by_expert(x[row], m, expert) for m in (experts.gate, experts.up)
                )
                inner = self.activate(gates, experts.activation, ups, experts.limit)
                scale = self._weight(experts.scales.name)[expert] if experts.scales else 1
                total[row] += weight * scale * self._by_expert(inner, experts.down, expert)
        return total

    def output_rows(self, x: FloatArray) -> FloatArray:
        return x

    def _run(self, start: int, tokens: Sequence[int], stored_at: int | None = None) -> FloatArray:
        self._tokens, self._positions = list(tokens), range(start, start + len(tokens))
        self._leaf_stored_at = stored_at
        return self._architecture.forward(self)

    def _store_rows(self, x: FloatArray, owner: State) -> None:
        for row, position in zip(x, self._positions, strict=True):
            self._stored[self._entry(owner, position)] = row

    def _load_rows(self, owner: State, count: int) -> FloatArray:
        return np.array([self._stored[self._entry(owner, p)] for p in range(count)], np.float32)

    def _by_expert(self, x: FloatArray, matrix: Matrix, expert: int) -> FloatArray:
        bias = self._bias(matrix.bias).reshape(matrix.experts, -1)[expert] if matrix.bias else 0
        return np.asarray(self.linear(x, matrix.of_expert(expert)) + bias)

    def _attend(
        self, queries: FloatArray, how: SharedKvAttention, sinks: Vector | None
    ) -> FloatArray:
        layer, results = how.kv_source, []
        sunk = self._weight(sinks.name) if sinks else np.full(how.heads, -np.inf, np.float32)
        for query, position in zip(queries, self._positions, strict=True):
            place = self._segment.anchor if how.anchored else position
            visible = self._visible(place - 1 if how.anchored else place, layer)
            past = np.array([self._stored[self._entry(layer, each)] for each in visible])
            past = past.repeat(how.heads // layer.kv_heads, axis=2)

            turned = _rotate(query.reshape(how.heads, -1), place, how.rope, self._segment.short)
            scores = np.einsum("hd,phd->hp", turned, past[:, 0]) * how.scale
            if cap := layer.softcap:
                scores = cap * np.tanh(scores / cap)
            scores = np.column_stack([scores, sunk])
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            results.append(np.ravel(np.einsum("hp,phd->hd", weights[:, :-1], past[:, 1])))
        return np.array(results)

    def _visible(self, position: int, layer: AttentionSpec) -> range:
        earliest = min(layer.first, position)
        if layer.window:
            edge = self._positions.start if layer.anchored else position
            earliest = max(earliest, edge + 1 - layer.window)
        return range(earliest, position + 1 if layer.causal else self._positions.stop)

    def _recur_once(
        self, state: FloatArray, position: int, rule: DeltaRule
    ) -> tuple[FloatArray, FloatArray]:
        filters = self._weight(rule.convolution.name).reshape(rule.channels, rule.length)
        earlier = range(min(rule.length, position + 1))
        inputs = [self._stored[self._entry(rule, position - back)] for back in earlier]
        mixed = np.sum(
            [filters[:, -1 - back] * inputs[back][: rule.channels] for back in earlier], 0
        )
        width = rule.key_heads * rule.key_size
        queries, keys, values = np.split(self.activate(mixed, "silu"), [width, 2 * width])
        heads, group = np.arange(rule.value_heads), rule.value_heads // rule.key_heads
        owners = heads % rule.key_heads if rule.tiled else heads // group
        query, key = (_unit(each.reshape(rule.key_heads, -1))[owners] for each in (queries, keys))

        forgetting, writing = np.split(inputs[0][rule.channels :], [-rule.value_heads])
        pace = (forgetting + self._weight(rule.forgetting_bias.name)).reshape(rule.value_heads, -1)
        decay = self._weight(rule.decay.name)[:, None]
        if rule.lower_bound is None:
            state = state * np.exp(decay * np.logaddexp(0, pace))[:, :, None]
        else:
            state = state * np.exp(rule.lower_bound * _sigmoid(-decay * pace))[:, :, None]
        surprise = values.reshape(rule.value_heads, -1) - np.einsum("hk,hkv->hv", key, state)
        state = state + np.einsum("hk,hv->hkv", key, _sigmoid(writing)[:, None] * surprise)
        return state, np.ravel(np.einsum("hk,hkv->hv", query, state)) * rule.key_size**-0.5

    def _copy(self, windowed: bool, source: int, destination: int) -> None:
        held = [(key, x) for key, x in self._stored.items() if key[:2] == (windowed, source)]
        self._stored |= {key._replace(page=destination): x for key, x in held}

    def _bias(self, bias: Vector | None) -> FloatArray:
        return self._weight(bias.name) if bias else np.zeros(1, np.float32)

    def _entry(self, owner: State, position: int) -> _Entry:
        if self._leaf_stored_at is not None and position in self._positions:
            position = self._leaf_stored_at
        windowed = window_reach(owner) is not None
        pages = self._segment.window_table if windowed else self._segment.pages
        return _Entry(windowed, pages[position // PAGE_TOKENS], position % PAGE_TOKENS, owner)


def _coefficients(x: FloatArray, streams: int) -> tuple[FloatArray, FloatArray, FloatArray]:
    pre, post, mix = np.hsplit(x, [streams, 2 * streams])
    return pre, post, mix.reshape(-1, streams, streams)


def _softmax(x: FloatArray, axis: int) -> FloatArray:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _unit(heads: FloatArray) -> FloatArray:
    return np.asarray(heads / np.sqrt(np.sum(heads * heads, axis=1, keepdims=True) + 1e-6))


def _rotate(heads: FloatArray, position: int, rope: Rope, short: bool) -> FloatArray:
    angles = np.array(rope.frequencies_for(short), np.float32) * position
    cos, sin = (rope.amplitude * wave(angles) for wave in (np.cos, np.sin))
    half = len(angles)
    first, second, rest = np.split(heads, [half, 2 * half], axis=1)
    return np.hstack([first * cos - second * sin, second * cos + first * sin, rest])


def _sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def route(logits: FloatArray, bias: FloatArray, routing: Routing) -> list[tuple[int, float]]:
    """Return the chosen experts, with their weights."""
    if routing.scoring == "softmax":
        scores = np.exp(logits - np.logaddexp.reduce(logits))
    else:
        scores = _sigmoid(logits)
    merits = (scores + bias).reshape(routing.groups, -1)
    best_groups = np.argsort(-np.sort(merits)[:, -routing.group_ranks :].sum(1), kind="stable")
    merits[best_groups[routing.chosen_groups :]] = -np.inf
    chosen = np.argsort(-merits.ravel(), kind="stable")[: routing.chosen]
    weights = scores[chosen] / (scores[chosen].sum() + 1e-20 if routing.normalized else 1)
    return list(zip(chosen.tolist(), (weights * routing.scale).tolist(), strict=True))


def draw(logits: FloatArray, temperature: float, floor: float, key: int) -> int:
    tokens = np.flatnonzero((logits >= floor) & (logits > -np.inf))
    return int(tokens[np.argmax(logits[tokens] + temperature * _gumbel(key, tokens))])


def gumbel(key: int, count: int) -> NDArray[np.float64]:
    return _gumbel(key, np.arange(count))


def _gumbel(key: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    bits = _mix(_mix(tokens.astype(np.uint32) ^ np.uint32(key & 0xFFFFFFFF)) + np.uint32(key >> 32))
    uniform = ((bits >> (32 - noise.UNIFORM_BITS)) + 0.5) / 2**noise.UNIFORM_BITS
    return np.asarray(-np.log(-np.log1p(-np.minimum(uniform, noise.LARGEST_UNIFORM))))


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in zip(noise.MIX_SHIFTS, (*noise.MIX_MULTIPLIERS, 1), strict=True):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(multiplier)
    return bits
