"""Made-up models that use the common ops, on which a back end is compared with the reference."""

from dataclasses import dataclass, replace

import numpy as np

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity, ModelRunner, Slot
from outrider.backends.reference import ReferenceRunner
from outrider.backends.state_kinds import allows_leaves
from outrider.backends.step import Batch, Segment, StateCheckpoint
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture, Ops, Tensor
from outrider.models.specs import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    HiddenStateCache,
    Matrix,
    Norm,
    Rope,
    Routing,
    SharedKvAttention,
    Vector,
)
from outrider.system.arrays import FloatArray, ceil_div
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, write_halves
from outrider.weights.quantization import convert, decode
from outrider.weights.scaled_blocks import E4M3_VALUES, SCALED_SCHEMES, ScaledRows, pack_scaled
from outrider.weights.tensor import StoredTensor
from outrider.weights.types import WeightType

_WEIGHT_SIZE = 0.125
CHUNK = 64  # of attention, in both back ends


class EveryOp:
    """Tests the common ops, on heads that end inside a sweep and a split with two chunks."""

    vocab_size, max_positions = 160, 4 * CHUNK + 3

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        width, head = self.vocab_size, 80
        a, b, c = (Matrix(name, width, width) for name in "abc")
        gain = Vector("gain", width)
        x = ops.add(ops.embed(a), ops.embed_positions(Matrix("p", 300, width), 2))
        normed = ops.norm(x, Norm(gain, 1e-5, bias=gain, centered=True))
        queries, keys, values = ops.linears(normed, a, b, c)
        rope = Rope((0.5,) * 30)
        layer = AttentionSpec(
            layer=0, heads=2, kv_heads=2, head_size=head, scale=0.1, rope=rope, window=250
        )
        mixed = ops.attend(queries, ops.norm_heads(keys, Vector("k", head), 1e-5), values, layer)
        gate, up, down = (Matrix(name, width, width, experts=4) for name in "xyz")
        routing = Routing(experts=4, chosen=2)
        experts = Experts(
            routing=routing, bias=None, gate=gate, up=up, down=down, activation="silu"
        )
        routed = ops.moe(mixed, ops.linear(x, Matrix("router", 4, width)), experts)
        return ops.scale(ops.output_rows(ops.linear(routed, b, residual=mixed)), 0.5)


class OpsOfHeads:
    """Tests the ops of draft heads, on widths that end inside a vector, over two chunks."""

    vocab_size, max_positions = 64, CHUNK + 5

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        hidden_cache = HiddenStateCache("m", 60)
        convolution = Convolution(Vector("base", 3 * 60), 3, 20)
        x = ops.embed(Matrix("a", self.vocab_size, 60))
        deltas = ops.linear(x, Matrix("deltas", 9, 60))
        ops.store_hidden(ops.convolve(x, deltas, convolution), hidden_cache)
        both = ops.concat(ops.load_hidden(hidden_cache), x)
        layer = AttentionSpec(
            layer=0,
            heads=1,
            kv_heads=1,
            head_size=120,
            scale=8.0,
            rope=Rope((0.5,) * 30),
            first=2,
            causal=False,
        )
        return ops.output_rows(ops.attend(both, both, both, layer))


class Windows:
    """Tests a sliding window with sinks, full attention with a softcap, and shared KV over both."""

    vocab_size, max_positions = 72, CHUNK + 21

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        head, rope = 24, Rope((0.5,) * 8)
        x = ops.scale(ops.embed(Matrix("a", self.vocab_size, 6 * head)), 8.0)
        queries, keys, values = ops.split(x, 3)
        full = AttentionSpec(layer=0, heads=2, kv_heads=2, head_size=head, scale=0.2, rope=rope)
        sliding = replace(full, layer=1, window=11, windowed=True, sinks=Vector("sinks", 2))
        full = replace(full, softcap=1.5)
        results = [ops.attend(queries, keys, values, layer) for layer in (full, sliding)]
        for kv_source, anchored in (sliding, False), (sliding, True), (full, True):
            how = SharedKvAttention(
                kv_source=kv_source,
                heads=6,
                scale=0.3,
                rope=Rope((0.25,) * 4),
                anchored=anchored,
            )
            results.append(ops.attend_shared(x, how))
        return ops.output_rows(ops.linear(ops.concat(*results), Matrix("b", 72, 22 * head)))


class Gates:
    """Tests activations that are not zero at zero, on padded rows, and experts with biases."""

    vocab_size, max_positions = 40, 19

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        width = self.vocab_size
        x = ops.scale(ops.embed(Matrix("a", width, width)), 40.0)
        gate, up, down = (
            Matrix(name, *shape, bias=Vector(f"{name} bias", 3 * shape[0]), experts=3)
            for name, shape in {"x": (50, width), "y": (50, width), "z": (width, 50)}.items()
        )
        experts = Experts(
            routing=Routing(experts=3, chosen=2),
            bias=None,
            gate=gate,
            up=up,
            down=down,
            activation="capped_glu",
            scales=Vector("scales", 3),
        )
        routed = ops.moe(x, ops.linear(x, Matrix("router", 3, width)), experts)
        one = ops.linear(routed, Matrix("one", 1, width, role="sensitive"))
        x = ops.add(ops.activate(routed, "sigmoid"), ops.activate(one, "sigmoid", routed))
        x = ops.activate(ops.scale(ops.multiply(x, Vector("gain", width)), 8.0), "tanh")
        return ops.output_rows(ops.linear(x, Matrix("b", width, width)))


class Recurrent:
    """Tests recurrent layers alone, whose value heads share key heads in both orders."""

    vocab_size, max_positions = 64, 2 * PAGE_TOKENS + 7

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        x, results = ops.scale(ops.embed(Matrix("a", self.vocab_size, 64)), 16.0), []
        for layer, (key_size, value_size, length) in enumerate([(32, 64, 4), (10, 21, 3)]):
            channels = 4 * (key_size + value_size)
            rule = DeltaRule(
                layer=layer,
                key_heads=2,
                value_heads=4,
                key_size=key_size,
                value_size=value_size,
                length=length,
                convolution=Vector(f"taps {layer}", channels * length),
                decay=Vector(f"decay {layer}", 4),
                forgetting_bias=Vector(f"bias {layer}", 4),
                tiled=layer > 0,
            )
            widths = {"inputs": channels, "forgetting": 4, "writing": 4}
            matrices = (Matrix(f"{name} {layer}", width, 64) for name, width in widths.items())
            inputs, forgetting, writing = ops.linears(x, *matrices)
            results.append(ops.gated_delta_rule(inputs, forgetting, writing, rule))
        return ops.output_rows(ops.linear(ops.concat(*results), Matrix("b", 64, 4 * (64 + 21))))


class OneMatmul:
    """Tests a matmul, with rows for a whole tile and a part of one."""

    vocab_size, max_positions = 64, 19

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        table = Matrix("a", self.vocab_size, 2 * SUPERBLOCK)
        return ops.linear(ops.output_rows(ops.embed(table)), replace(table, name="b"))


class OneLayer:
    """Tests grouped-query attention, after a matmul wide enough for a GPU to split its sums."""

    vocab_size, max_positions = 64, 7

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        table = Matrix("a", self.vocab_size, 4 * SUPERBLOCK)
        widths = {"q": 128, "k": 32, "v": 32}
        matrices = (Matrix(name, width, table.inputs) for name, width in widths.items())
        queries, keys, values = ops.linears(ops.embed(table), *matrices)
        layer = AttentionSpec(layer=0, heads=4, kv_heads=1, head_size=32, scale=1.0, rope=Rope())
        return ops.output_rows(ops.attend(queries, keys, values, layer))


@dataclass(frozen=True)
class Trial:
    """One pass over all of a model's positions, and the logits that it should give."""

    architecture: Architecture
    tensors: dict[str, StoredTensor]
    capacity: Capacity
    batch: Batch
    expected: FloatArray

    @classmethod
    def of(cls, architecture: Architecture, kind: WeightType) -> "Trial":
        tensors, rows, inventory = {}, architecture.max_positions, Inventory(architecture)
        for weight in inventory.weights().values():
            if isinstance(weight, Vector):
                tensors[weight.name] = random_tensor(weight.name, (weight.size,), WeightType.F32)
            else:
                shape = weight.outputs, weight.inputs
                tensors |= {m.name: random_tensor(m.name, shape, kind) for m in weight.parts()}
        rules = [state for state in inventory.state if isinstance(state, DeltaRule)]
        for name in (rule.decay.name for rule in rules):
            decay = -np.abs(tensors[name].floats())
            tensors[name] = _stored(name, decay.shape, WeightType.F32, decay.tobytes())
        pages = ceil_div(rows, PAGE_TOKENS)
        ends = range(PAGE_TOKENS, rows + 1, PAGE_TOKENS) if rules else ()
        saves = [StateCheckpoint(position, slot) for slot, position in enumerate(ends)]
        capacity = Capacity(
            rows=rows,
            positions=rows,
            pages=pages,
            window_pages=pages + 1,
            state_checkpoints=len(saves),
            has_leaves=allows_leaves(inventory.state),
        )
        tokens = [row % architecture.vocab_size for row in range(rows)]
        whole = Segment(tokens, start=0, pages=range(pages)[::-1], outputs=rows, saves=saves)
        batch = [replace(whole, window_pages=range(1, pages + 1), anchor=rows - 5)]
        expected = ReferenceRunner(architecture, tensors).all_logits(batch)
        return cls(architecture, tensors, capacity, batch, expected)

    def last_rows(self, count: int) -> Batch:
        """Return a batch that repeats the last logits of `batch`, from its first checkpoint."""
        [whole] = self.batch
        start, resumes = len(whole.tokens) - count, whole.saves[0] if whole.saves else None
        tail = replace(whole, tokens=whole.tokens[start:], start=start, outputs=count)
        return [replace(tail, resumes=resumes, saves=())]

    def is_exact_with_a_leaf(self, runner: ModelRunner, logits: FloatArray) -> bool:
        """Say whether the last two `logits` of `batch` come again by way of an accepted leaf."""
        [tail], [last] = self.last_rows(3), self.last_rows(1)
        (parent, token, _), position = tail.tokens, tail.start + 1
        tree = replace(tail, tokens=[parent, token ^ 1, token], leaves=[position], outputs=1)
        of_leaf = runner.all_logits([tree]).copy()
        slots = (Slot.of(at, tail.pages, tail.window_table) for at in (position + 1, position))
        runner.copy_slot(*slots)
        return np.array_equal(np.vstack([of_leaf, runner.all_logits([last])]), logits[-2:])

    def error_of(self, logits: FloatArray) -> float:
        return float(np.linalg.norm(logits - self.expected) / np.linalg.norm(self.expected))


def random_tensor(name: str, shape: tuple[int, ...], kind: WeightType) -> StoredTensor:
    """Make up a tensor. Few types have an encoder, so blocks are random bytes with sane scales."""
    random = np.random.default_rng(list(name.encode()))
    if kind == WeightType.NVFP4:
        data = random.integers(0, 256, (shape[0], kind.bytes_of(shape[1])), np.uint8)
        data[:, :: kind.block_bytes] %= 0x7F  # E4M3 from zero to 448
        global_scales = random.uniform(1, 2, (shape[0], 2)) * (_WEIGHT_SIZE, 300)
        data = np.hstack([global_scales.astype(np.float32).view(np.uint8), data])
    elif kind in SCHEMES and not SCHEMES[kind].has_exponents:
        blocks = np.prod(shape) // kind.block_size
        data = random.integers(0, 256, (blocks, kind.block_bytes), np.uint8)
        halves = random.uniform(-1, 1, (blocks, 1 + SCHEMES[kind].has_minimums)).astype(np.float16)
        write_halves(data, kind, halves.view(np.uint8))
        halves *= _WEIGHT_SIZE / decode(data, kind).std()
        write_halves(data, kind, halves.view(np.uint8))
    elif scheme := SCALED_SCHEMES.get(kind):
        blocks_shape = shape[0], shape[1] // kind.block_size
        codes = random.integers(0, 2**scheme.bits, (*blocks_shape, kind.block_size), np.uint8)
        if scheme.is_float:
            codes[np.isnan(E4M3_VALUES[codes])] = 0
        scales = random.uniform(0.5, 1, blocks_shape).astype(np.float32)
        numbers = ScaledRows(
            codes, scales, random.integers(0, 2**scheme.bits, blocks_shape, np.uint8)
        )
        scales *= _WEIGHT_SIZE / decode(pack_scaled(numbers, kind), kind).std()
        data = pack_scaled(numbers, kind)
    else:
        floats = random.normal(0, _WEIGHT_SIZE, shape).astype(np.float32)
        data = convert(floats.view(np.uint8), WeightType.F32, kind)
    return _stored(name, shape, kind, data.tobytes())


def _stored(name: str, shape: tuple[int, ...], kind: WeightType, data: bytes) -> StoredTensor:
    return StoredTensor(name=name, type=kind, shape=shape, read=lambda at, n: data[at : at + n])
