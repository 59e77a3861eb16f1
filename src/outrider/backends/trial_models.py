"""Made-up models that use every op, on which a back end is compared with the reference."""

from dataclasses import dataclass, replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from outrider.backends.reference import ReferenceProgram
from outrider.core.arrays import FloatArray, ceil_div
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS, Batch, Segment
from outrider.core.inventory import Inventory
from outrider.core.ops import (
    Architecture,
    Attention,
    Convolution,
    Experts,
    Matrix,
    Memo,
    Norm,
    Ops,
    Rotation,
    Routing,
    Tensor,
    Vector,
)
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, unpack
from outrider.weights.quantization import convert, decode
from outrider.weights.tensor import StoredTensor

_WEIGHT_SIZE = 0.125
_CHUNK = 64  # of attention, in both back ends


class EveryOp:
    """Two heads of whole sweeps and a remainder, and a context in which one part has two chunks."""

    vocab_size, max_positions = 160, 4 * _CHUNK + 3

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        width, head = self.vocab_size, 80
        a, b, c = (Matrix(name, width, width) for name in "abc")
        gain = Vector("gain", width)
        x = ops.add(ops.embed(a), ops.embed_positions(Matrix("p", 300, width), 2))
        normed = ops.norm(x, Norm(gain, 1e-5, bias=gain, centered=True))
        queries, keys, values = ops.linears(normed, a, b, c)
        rotation = Rotation((0.5,) * 30)
        layer = Attention(
            layer=0, heads=2, kv_heads=2, head_size=head, scale=0.1, rotation=rotation, window=250
        )
        mixed = ops.attend(queries, ops.norm_heads(keys, Vector("k", head), 1e-5), values, layer)
        gate, up, down = (Matrix(name, width, width, experts=4) for name in "xyz")
        routing = Routing(experts=4, chosen=2)
        experts = Experts(
            routing=routing, bias=None, gate=gate, up=up, down=down, activation="silu"
        )
        routed = ops.mix_experts(mixed, ops.linear(x, Matrix("router", 4, width)), experts)
        return ops.scale(ops.output_rows(ops.linear(routed, b, residual=mixed)), 0.5)


class OpsOfHeads:
    """Widths that end inside a vector, and a segment that ends in a second chunk."""

    vocab_size, max_positions = 64, _CHUNK + 5

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        memo, convolution = Memo("m", 60), Convolution(Vector("base", 3 * 60), 3, 20)
        x = ops.embed(Matrix("a", self.vocab_size, 60))
        ops.keep(ops.convolve(x, ops.linear(x, Matrix("deltas", 9, 60)), convolution), memo)
        both = ops.concat(ops.recall(memo), x)
        layer = Attention(
            layer=0,
            heads=1,
            kv_heads=1,
            head_size=120,
            scale=8.0,
            rotation=Rotation((0.5,) * 30),
            first=2,
            causal=False,
        )
        return ops.output_rows(ops.attend(both, both, both, layer))


class OneProduct:
    """Rows for a whole tile and a part of one."""

    vocab_size, max_positions = 64, 19

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        table = Matrix("a", self.vocab_size, 2 * SUPERBLOCK)
        return ops.linear(ops.output_rows(ops.embed(table)), replace(table, name="b"))


class OneLayer:
    """Inputs enough for a GPU to cut its sums in parts, and queries that share their keys."""

    vocab_size, max_positions = 64, 7

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        table = Matrix("a", self.vocab_size, 4 * SUPERBLOCK)
        widths = {"q": 128, "k": 32, "v": 32}
        matrices = (Matrix(name, width, table.inputs) for name, width in widths.items())
        queries, keys, values = ops.linears(ops.embed(table), *matrices)
        layer = Attention(
            layer=0, heads=4, kv_heads=1, head_size=32, scale=1.0, rotation=Rotation()
        )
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
    def of(cls, architecture: Architecture, kind: Type) -> "Trial":
        tensors, rows = {}, architecture.max_positions
        for weight in Inventory(architecture).weights().values():
            if isinstance(weight, Vector):
                tensors[weight.name] = random_tensor(weight.name, (weight.size,), Type.F32)
            else:
                shape = weight.outputs, weight.inputs
                tensors |= {m.name: random_tensor(m.name, shape, kind) for m in weight.parts()}
        capacity = Capacity(rows=rows, positions=rows, pages=ceil_div(rows, PAGE_TOKENS))
        tokens = [row % architecture.vocab_size for row in range(rows)]
        batch = [Segment(tokens, start=0, pages=range(capacity.pages)[::-1], outputs=rows)]
        expected = ReferenceProgram(architecture, tensors).run(batch)
        return cls(architecture, tensors, capacity, batch, expected)

    def error_of(self, logits: FloatArray) -> float:
        return float(np.linalg.norm(logits - self.expected) / np.linalg.norm(self.expected))


def random_tensor(name: str, shape: tuple[int, ...], kind: Type) -> StoredTensor:
    """Quantized blocks are random bytes with sane scales, since few types can be encoded here."""
    random = np.random.default_rng(list(name.encode()))
    if kind in SCHEMES:
        size, block_bytes = GGML_QUANT_SIZES[kind]
        data = random.integers(0, 256, (np.prod(shape) // size, block_bytes), np.uint8)
        halves = unpack(data, kind).halves.view(np.float16)
        halves[:] = random.uniform(-1, 1, halves.shape)
        halves *= _WEIGHT_SIZE / decode(data, kind).std()
    else:
        floats = random.normal(0, _WEIGHT_SIZE, shape).astype(np.float32)
        data = convert(floats.view(np.uint8), Type.F32, kind)
    stored = data.tobytes()
    return StoredTensor(name=name, type=kind, shape=shape, read=lambda at, n: stored[at : at + n])
