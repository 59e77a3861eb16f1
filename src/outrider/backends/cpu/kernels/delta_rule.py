"""The gated delta rule. Every row, new or replayed, is computed from what the window pages hold.

In a page, each head of the queries, keys and values lies as [token][feature], padded with zeros to
whole strips. Then come the gates, as [token][decay or writing][value head] in float32.
KDA, whose decay is `per_channel`, has a padded key's worth of decays for each value head.

A value head's state lies as [strip][key feature][column]. Its columns never meet, so one strip
stays in the nearest cache for all of a page's rows. Checkpoints lie at the ends of pages, and each
page is begun afresh from the state alone, so resuming changes no bit.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.cpu.kernels.kv_cache import POSITION, ROW_WORDS, WINDOW_TABLE, KvFormat
from outrider.jit.emitter import F32, I32
from outrider.jit.flow import Variable, loop, out_of_line, when
from outrider.jit.instruction_sets import InstructionSet
from outrider.jit.kernel import ByteRows, Float, FloatRows, Floats, Int, Ints, Task
from outrider.jit.maths import exp, sigmoid, softplus
from outrider.jit.memory import CACHE_LINE, Pointer
from outrider.jit.values import Value, constant, lane_numbers, maximum, minimum, select, sqrt
from outrider.models.specs import DeltaRule
from outrider.system.arrays import FloatArray, round_up
from outrider.weights.blocks import BLOCK

# The words that describe a segment, and those of each checkpoint that it saves.
SEGMENT_WORDS = 8
_ROW, _START, _STOP, _TABLE, _RESUMED_POSITION, _RESUMED_SLOT, _FIRST_SAVE, _SAVES = range(8)
SAVE_WORDS, _SAVED_POSITION, _SAVED_SLOT = 2, 0, 1
NO_SLOT = -1

_EPSILON = 1e-6
_LINE_FLOATS = CACHE_LINE // 4


def strip_columns(isa: InstructionSet) -> int:
    """Return a strip's width, which hides an addition's latency. 128 rows of it fit 16 KiB."""
    return min(4 * isa.lanes, BLOCK)


def input_bytes(kv: KvFormat, rule: DeltaRule) -> int:
    """Return the layer's share of a window page."""
    key_width, value_width = _widths(kv.isa, rule)
    channels = 2 * rule.key_heads * key_width + rule.value_heads * value_width
    strengths = round_up(rule.value_heads, kv.isa.lanes)
    gates = strengths + (strengths if rule.lower_bound is None else rule.value_heads * key_width)
    return PAGE_TOKENS * (channels * kv.element_bytes + gates * 4)


def state_floats(isa: InstructionSet, rule: DeltaRule) -> int:
    """Return the layer's share of a state checkpoint."""
    return rule.value_heads * rule.key_size * _widths(isa, rule)[1]


def scratch_floats(isa: InstructionSet, rule: DeltaRule) -> int:
    """Return the size of a thread's `_Workspace`."""
    key_width, value_width = _widths(isa, rule)
    keys = 2 if rule.lower_bound is None else 4
    rows = PAGE_TOKENS * (keys * key_width + value_width + 2)
    inputs = (PAGE_TOKENS + rule.length - 1) * max(key_width, value_width)
    return rule.key_size * value_width + rows + inputs


def arranged_taps(isa: InstructionSet, rule: DeltaRule, taps: FloatArray) -> FloatArray:
    """Reorder convolution weights from [channel][tap] to [head][tap][padded feature]."""
    by_channel = taps[: rule.convolution.size].reshape(rule.channels, rule.length)
    kinds = np.split(by_channel, [2 * rule.key_heads * rule.key_size])
    sizes, parts = (rule.key_size, rule.value_size), []
    for kind, size, width in zip(kinds, sizes, _widths(isa, rule), strict=True):
        heads = kind.reshape(-1, size, rule.length).transpose(0, 2, 1)
        parts.append(np.pad(heads, ((0, 0), (0, 0), (0, width - size))).ravel())
    return np.concatenate(parts)


def _widths(isa: InstructionSet, rule: DeltaRule) -> tuple[int, int]:
    columns = strip_columns(isa)
    return round_up(rule.key_size, columns), round_up(rule.value_size, columns)


@dataclass(frozen=True)
class _Inputs:
    """One sequence's inputs to one layer. Heads are numbered through queries, keys and values."""

    kv: KvFormat
    per_channel: bool
    pool: Pointer
    pages: Pointer
    page_bytes: Value
    key_heads: Value
    value_heads: Value
    key_size: Value
    value_size: Value

    @property
    def heads(self) -> Value:
        return 2 * self.key_heads + self.value_heads

    @property
    def key_width(self) -> Value:
        return _padded(self.key_size, strip_columns(self.kv.isa))

    @property
    def value_width(self) -> Value:
        return _padded(self.value_size, strip_columns(self.kv.isa))

    def size(self, head: Value) -> Value:
        return select(head < 2 * self.key_heads, self.key_size, self.value_size)

    def width(self, head: Value) -> Value:
        return select(head < 2 * self.key_heads, self.key_width, self.value_width)

    def channel(self, head: Value) -> Value:
        return self._before(head, self.key_size, self.value_size)

    def padded_channel(self, head: Value) -> Value:
        return self._before(head, self.key_width, self.value_width)

    def features(self, head: Value, position: Value) -> Pointer:
        return self._start(head, position) + position % PAGE_TOKENS * self.width(head)

    def gates(self, position: Value) -> tuple[Pointer, Pointer]:
        """Point at each value head's decay (the paper's alpha) and write strength (its beta)."""
        width = _padded(self.value_heads, self.kv.isa.lanes)
        count = self.value_heads * self.key_width if self.per_channel else width
        first = self._start(self.heads, position).view(F32)
        decays = first + position % PAGE_TOKENS * (count + width)
        return decays, decays + count

    def _start(self, head: Value, position: Value) -> Pointer:
        page = self.pool + self.pages[position // PAGE_TOKENS] * self.page_bytes
        return page.view(self.kv.element) + self.padded_channel(head) * PAGE_TOKENS

    def _before(self, head: Value, each_key: Value, each_value: Value) -> Value:
        of_keys = minimum(head, 2 * self.key_heads)
        return of_keys * each_key + (head - of_keys) * each_value


@dataclass(frozen=True)
class _Workspace:
    """A value head's state, and one page's rows as the rule takes them."""

    per_channel: bool
    state: Pointer
    key_size: Value
    key_width: Value
    value_width: Value

    @property
    def state_floats(self) -> Value:
        return self.key_size * self.value_width

    def query(self, row: Value | int) -> Pointer:
        return self.state + self.state_floats + self.key_width * row

    def key(self, row: Value | int) -> Pointer:
        return self.query(PAGE_TOKENS) + self.key_width * row

    def decays(self, row: Value | int) -> Pointer:
        """Point at a row's decay of each key feature, which only KDA has."""
        return self.key(PAGE_TOKENS) + self.key_width * row

    def recalling_key(self, row: Value | int) -> Pointer:
        """Point at the key that reads the state before this row's decay. KDA's includes that."""
        return self.decays(PAGE_TOKENS + row) if self.per_channel else self.key(row)

    def value(self, row: Value | int) -> Pointer:
        return self.recalling_key(PAGE_TOKENS) + self.value_width * row

    def gates(self, row: Value | int) -> Pointer:
        return self.value(PAGE_TOKENS) + 2 * row

    @property
    def unmixed(self) -> Pointer:
        """Point at the room for one head's inputs to the convolution."""
        return self.gates(PAGE_TOKENS)


def store_inputs(
    kv: KvFormat,
    per_channel: bool,
    task: Task,
    *,
    x: FloatRows,
    forgetting: FloatRows,
    writing: FloatRows,
    decay: Floats,
    forgetting_bias: Floats,
    lower_bound: Float,
    rows: Ints,
    row_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
    key_heads: Int,
    value_heads: Int,
    key_size: Int,
    value_size: Int,
) -> None:
    """Store one head of one row for each item. An extra head stands for the gates."""
    isa, lanes, shape = kv.isa, kv.isa.lanes, (key_heads, value_heads, key_size, value_size)
    for item in task.items():
        head, row = item // rows[0], item % rows[0]
        words = row_table + row * ROW_WORDS
        position, pages = words[POSITION], page_tables + words[WINDOW_TABLE]
        inputs = _Inputs(kv, per_channel, pool.base, pages, pool.stride, *shape)
        with when(head < inputs.heads):
            source, size = x[row] + inputs.channel(head), inputs.size(head)
            target = inputs.features(head, position)
            for feature in loop(inputs.width(head), step=lanes):
                inside = lane_numbers(lanes) < (size - feature).to(I32)
                features = (source + minimum(feature, size)).load(lanes)
                (target + feature).store(kv.encode(select(inside, features, 0.0)))
        with when(head.equals(inputs.heads)):
            decays, strengths = inputs.gates(position)
            for first in loop(value_heads, step=lanes):
                (strengths + first).store(sigmoid(isa, (writing[row] + first).load(lanes)))
                if not per_channel:
                    pace, rate, bias = (
                        (each + first).load(lanes)
                        for each in (forgetting[row], decay, forgetting_bias)
                    )
                    (decays + first).store(exp(isa, rate * softplus(isa, pace + bias)))
        if per_channel:
            with when((head >= 2 * key_heads) & (head < inputs.heads)):
                own = head - 2 * key_heads
                decays = inputs.gates(position)[0] + own * inputs.key_width
                for feature in loop(key_size, step=lanes):
                    pace, bias = (
                        (each + own * key_size + feature).load(lanes)
                        for each in (forgetting[row], forgetting_bias)
                    )
                    fraction = sigmoid(isa, -decay[own] * (pace + bias))
                    (decays + feature).store(exp(isa, lower_bound * fraction))


def gated_delta_rule(
    kv: KvFormat,
    per_channel: bool,
    task: Task,
    *,
    segment_table: Ints,
    save_table: Ints,
    page_tables: Ints,
    pool: ByteRows,
    checkpoints: FloatRows,
    key_heads: Int,
    value_heads: Int,
    key_size: Int,
    value_size: Int,
    taps: Floats,
    length: Int,
    tiled: Int,
    scratch: FloatRows,
    out: FloatRows,
) -> None:
    """Run one value head through one segment, from its checkpoint, for each item."""
    isa, columns = kv.isa, strip_columns(kv.isa)
    shape = key_heads, value_heads, key_size, value_size
    for item in task.items():
        words, head = segment_table + item // value_heads * SEGMENT_WORDS, item % value_heads
        owner = select(tiled > 0, head % key_heads, head // (value_heads // key_heads))
        pages, start, end = page_tables + words[_TABLE], words[_START], words[_STOP]
        inputs = _Inputs(kv, per_channel, pool.base, pages, pool.stride, *shape)
        own = scratch[task.thread]
        space = _Workspace(per_channel, own, key_size, inputs.key_width, inputs.value_width)
        own_checkpoints = replace(checkpoints, base=checkpoints.base + head * space.state_floats)

        source = Variable(own_checkpoints[words[_RESUMED_SLOT]].address)
        with when(words[_RESUMED_SLOT].equals(NO_SLOT)):
            source.value = space.state.address
            for first in loop(space.state_floats, step=columns):
                (space.state + first).store(constant(0, F32, columns))

        for first in loop(end, start=words[_RESUMED_POSITION], step=PAGE_TOKENS):
            stop = minimum(first + PAGE_TOKENS, end)
            first_new = minimum(maximum(start, first), stop)
            _prepare(inputs, space, taps, length, owner, head, first, first_new, stop)
            results = out[words[_ROW] + first - start] + head * value_size
            for column in loop(value_size, step=columns):
                strip = Pointer.at(source.value, F32) + column * key_size
                rows = first_new - first, stop - first
                places = results + column, out.stride, value_size - column
                out_of_line(partial(_advance, isa), space, strip, column, *rows, *places)
            source.value = space.state.address

            for index in loop(words[_SAVES]):
                save = save_table + (words[_FIRST_SAVE] + index) * SAVE_WORDS
                with when(save[_SAVED_POSITION].equals(stop)):
                    target = own_checkpoints[save[_SAVED_SLOT]]
                    for at in loop(space.state_floats, step=columns):
                        (target + at).store((space.state + at).load(columns))


def _prepare(
    inputs: _Inputs,
    space: _Workspace,
    taps: Pointer,
    length: Value,
    owner: Value,
    head: Value,
    first: Value,
    first_new: Value,
    stop: Value,
) -> None:
    """Fill the workspace with the positions from `first` on. Replayed ones need no query."""
    isa, key_heads = inputs.kv.isa, inputs.key_heads
    for position in loop(stop, start=first):
        for index, gate in enumerate(inputs.gates(position)):
            space.gates(position - first)[index] = gate[head]
    for number, since, target in (
        (owner, first_new, space.query(first_new - first)),
        (key_heads + owner, first, space.key(0)),
        (2 * key_heads + head, first, space.value(0)),
    ):
        with when(since < stop):
            out_of_line(_convolve, inputs, number, taps, length, since, stop, space.unmixed, target)
    query_scale = 1.0 / sqrt(space.key_size.to(F32))
    for row in loop(stop - first, start=first_new - first):
        _set_length(isa, space.query(row), space.key_width, query_scale)
    for row in loop(stop - first):
        _set_length(isa, space.key(row), space.key_width, constant(1, F32))
        if space.per_channel:
            stored = inputs.gates(first + row)[0] + head * space.key_width
            for feature in loop(space.key_size, step=isa.lanes):
                decays, key = ((x + feature).load(isa.lanes) for x in (stored, space.key(row)))
                (space.decays(row) + feature).store(decays)
                (space.recalling_key(row) + feature).store(decays * key)


def _convolve(
    inputs: _Inputs,
    head: Value,
    taps: Pointer,
    length: Value,
    first: Value,
    stop: Value,
    unmixed: Pointer,
    out: Pointer,
) -> None:
    kv, isa, columns = inputs.kv, inputs.kv.isa, strip_columns(inputs.kv.isa)
    width, earliest = inputs.width(head), first + 1 - length
    for position in loop(stop, start=earliest):
        source = inputs.features(head, maximum(position, 0))
        for feature in loop(width, step=isa.lanes):
            x = select(position < 0, 0.0, kv.load(source + feature))
            (unmixed + (position - earliest) * width + feature).store(x)

    own_taps = taps + inputs.padded_channel(head) * length
    for row in loop(stop - first):
        for feature in loop(width, step=columns):
            total = Variable(constant(0, F32, columns))
            for tap in loop(length):
                weights = (own_taps + tap * width + feature).load(columns)
                x = (unmixed + (row + tap) * width + feature).load(columns)
                total.value = isa.multiply_add(weights, x, total.value)
            (out + row * width + feature).store(total.value * sigmoid(isa, total.value))


def _set_length(isa: InstructionSet, x: Pointer, width: Value, length: Value) -> None:
    columns = strip_columns(isa)
    squares = Variable(constant(0, F32, columns))
    for feature in loop(width, step=columns):
        part = (x + feature).load(columns)
        squares.value = isa.multiply_add(part, part, squares.value)
    factor = length / sqrt(squares.value.sum() + _EPSILON)
    for feature in loop(width, step=columns):
        (x + feature).store((x + feature).load(columns) * factor)


def _advance(
    isa: InstructionSet,
    space: _Workspace,
    source: Pointer,
    column: Value,
    replayed: Value,
    rows: Value,
    out: Pointer,
    out_stride: Value,
    columns_left: Value,
) -> None:
    """Take one strip from `source` through the workspace's rows, and leave it in the workspace.

    A row sweeps the strip once: as it updates the state, it also applies the next row's key.
    """
    columns, size = strip_columns(isa), space.key_size
    strip, zeros = space.state + column * size, constant(0, F32, columns)
    recalled = Variable(zeros)
    for feature in loop(size):
        state = (source + feature * columns).load(columns)
        (strip + feature * columns).store(state)
        recalled.value = isa.multiply_add(space.recalling_key(0)[feature], state, recalled.value)

    for first, stop, answers in (0, replayed, False), (replayed, rows, True):
        for row in loop(stop, start=first):
            decay, strength = space.gates(row)[0], space.gates(row)[1]
            known = recalled.value if space.per_channel else decay * recalled.value
            change = strength * ((space.value(row) + column).load(columns) - known)
            query, key = space.query(row), space.key(row)
            next_key = space.recalling_key(minimum(row + 1, rows - 1))
            # A checkpoint comes from memory, so the first rows prefetch the next strip.
            upcoming = source + size * (columns + minimum(row * _LINE_FLOATS, columns // 2))
            recalled.value, result = zeros, Variable(zeros)
            for feature in loop(size):
                (upcoming + feature * _LINE_FLOATS).prefetch()
                place = strip + feature * columns
                kept = space.decays(row)[feature] if space.per_channel else decay
                # Fused this way round, a strong decay makes no slow subnormal product.
                state = isa.multiply_add(place.load(columns), kept, key[feature] * change)
                place.store(state)
                recalled.value = isa.multiply_add(next_key[feature], state, recalled.value)
                if answers:
                    result.value = isa.multiply_add(query[feature], state, result.value)
            if answers:
                (out + row * out_stride).store_first(columns_left, result.value)


def _padded(size: Value, multiple: int) -> Value:
    return (size + (multiple - 1)) & -multiple
