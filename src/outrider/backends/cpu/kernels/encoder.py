"""An encoder's attention, in which each token sees its whole text and nothing is cached.

Queries, keys and values lie head by head, with `pitch` floats for each token. Each vector lane
holds one query, so no sum crosses lanes, and a query's result is the same in any span.
"""

from outrider.backends.cpu.kernels.kv_cache import CosSin, apply_rope
from outrider.jit.emitter import F32
from outrider.jit.flow import Variable, loop
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import Float, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import exp
from outrider.jit.memory import Pointer
from outrider.jit.values import Value, constant, maximum, minimum

# A span is its first row and its count of rows, and then its text's first token and length.
SPAN_WORDS = 4
# The keys of one step of the softmax. Their scores and values stay in the nearest cache.
_CHUNK = 64
# This many keys, or features of the values, share each load of a span's lanes.
_TILE = 4
_BELOW_ANY_SCORE = -1e30


def span_rows(isa: InstructionSet) -> int:
    return 2 * isa.lanes


def scratch_floats(isa: InstructionSet, pitch: int) -> int:
    return span_rows(isa) * (2 * pitch + _CHUNK)


def store_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    tokens: Ints,
    heads: Int,
    size: Int,
    pitch: Int,
    out: FloatRows,
) -> None:
    """Copy one row for each item, to the place of its token in each head of `out`."""
    for row in task.items():
        for head in loop(heads):
            source, target = x[row] + head * size, out[head] + tokens[row] * pitch
            for feature in loop(size, step=isa.lanes):
                (target + feature).store((source + feature).load(isa.lanes))


def store_rotated_heads(
    isa: InstructionSet,
    task: Task,
    *,
    x: FloatRows,
    tokens: Ints,
    positions: Ints,
    rope_table: Floats,
    heads: Int,
    size: Int,
    pitch: Int,
    out: FloatRows,
) -> None:
    """Store as `store_heads` does, after RoPE over each whole head."""
    for row in task.items():
        cos_sin = CosSin(rope_table + positions[row] * size, size)
        for head in loop(heads):
            source, target = x[row] + head * size, out[head] + tokens[row] * pitch
            for feature, count, rotated in apply_rope(isa.lanes, source, cos_sin, size):
                (target + feature).store_first(count, rotated)


def attend_to_text(
    isa: InstructionSet,
    task: Task,
    *,
    queries: FloatRows,
    keys: FloatRows,
    values: FloatRows,
    size: Int,
    pitch: Int,
    scale: Float,
    tokens: Ints,
    spans: Ints,
    span_table: Ints,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Attend with one head of one span of rows for each item."""
    lanes = span_rows(isa)
    zeros, own_queries = constant(0, F32, lanes), scratch[task.thread]
    totals, scores = own_queries + pitch * lanes, own_queries + 2 * pitch * lanes
    for item in task.items():
        head, span = item // spans[0], span_table + item % spans[0] * SPAN_WORDS
        first_row, rows, first_key, length = (span[word] for word in range(SPAN_WORDS))
        for lane in loop(lanes):
            query = queries[head] + tokens[first_row + minimum(lane, rows - 1)] * pitch
            for feature in loop(size):
                own_queries[feature * lanes + lane] = query[feature] * scale
        for feature in loop(pitch):
            (totals + feature * lanes).store(zeros)

        peak, mass = Variable(constant(_BELOW_ANY_SCORE, F32, lanes)), Variable(zeros)
        for first in loop(length, step=_CHUNK):
            count, start = minimum(length - first, _CHUNK), (first_key + first) * pitch
            old_peak = peak.value
            _score(isa, own_queries, keys[head] + start, count, size, pitch, scores, peak)
            decay = exp(isa, old_peak - peak.value)
            mass.value *= decay
            for key in loop(count):
                weights = exp(isa, (scores + key * lanes).load(lanes) - peak.value)
                (scores + key * lanes).store(weights)
                mass.value += weights
            _add_values(isa, scores, values[head] + start, count, size, pitch, totals, decay)

        for feature in loop(size):
            total = totals + feature * lanes
            total.store(total.load(lanes) / mass.value)
        for lane in loop(rows):
            result = out[first_row + lane] + head * size
            for feature in loop(size):
                result[feature] = totals[feature * lanes + lane]


def _score(
    isa: InstructionSet,
    queries: Pointer,
    keys: Pointer,
    count: Value,
    size: Value,
    pitch: Value,
    scores: Pointer,
    peak: Variable,
) -> None:
    """Score a chunk of keys, and raise the `peak`. A last tile repeats the last key."""
    lanes = span_rows(isa)
    for first in loop(count, step=_TILE):
        tile = [keys + minimum(first + at, count - 1) * pitch for at in range(_TILE)]
        sums = [Variable(constant(0, F32, lanes)) for _ in tile]
        for feature in loop(size):
            column = (queries + feature * lanes).load(lanes)
            for key, total in zip(tile, sums, strict=True):
                total.value = isa.multiply_add(column, key[feature], total.value)
        for at, total in enumerate(sums):
            (scores + (first + at) * lanes).store(total.value)
            peak.value = maximum(peak.value, total.value)


def _add_values(
    isa: InstructionSet,
    weights: Pointer,
    values: Pointer,
    count: Value,
    size: Value,
    pitch: Value,
    totals: Pointer,
    decay: Value,
) -> None:
    lanes = span_rows(isa)
    for first in loop(size, step=_TILE):
        places = [totals + (first + at) * lanes for at in range(_TILE)]
        sums = [Variable(place.load(lanes) * decay) for place in places]
        for key in loop(count):
            column, value = (weights + key * lanes).load(lanes), values + key * pitch + first
            for at, total in enumerate(sums):
                total.value = isa.multiply_add(column, value[at], total.value)
        for place, total in zip(places, sums, strict=True):
            place.store(total.value)
