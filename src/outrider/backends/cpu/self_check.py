"""Compares freshly compiled kernels with the reference back end, on made-up models."""

import sys
from dataclasses import replace

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from outrider.backends import reference
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.kernels.attention import CHUNK
from outrider.backends.cpu.packed_weights import PackedWeights
from outrider.backends.cpu.packing import pack
from outrider.backends.cpu.program import CpuProgram
from outrider.backends.cpu.weight_plan import WeightPlan
from outrider.core.arrays import FloatArray, ceil_div
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS, Segment
from outrider.core.config import Quantization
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
from outrider.jit.compiler import Library
from outrider.weights.blocks import SCHEMES, SUPERBLOCK, unpack
from outrider.weights.quantization import NATIVE_TYPES, convert, decode
from outrider.weights.tensor import StoredTensor

_WEIGHT_SIZE = 0.125
_TOLERANCES: dict[Quantization | None, float] = {"none": 1e-4, None: 0.05}


class _EveryOp:
    """Two heads of whole sweeps and a remainder, and a context in which one part has two chunks."""

    vocab_size, max_positions = 160, 4 * CHUNK + 3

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


class _OpsOfHeads:
    """Widths that end inside a vector, and a segment that ends in a second chunk."""

    vocab_size, max_positions = 64, CHUNK + 5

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
        return ops.attend(both, both, both, layer)


class _OneProduct:
    """Rows for a whole tile and a part of one."""

    vocab_size, max_positions = 64, 19

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        table = Matrix("a", self.vocab_size, 2 * SUPERBLOCK)
        return ops.linear(ops.embed(table), replace(table, name="b"))


def check(library: Library) -> None:
    """Exits with a message if any kernel is wrong."""
    backend = CpuBackend(library, threads=1)
    for kind in NATIVE_TYPES:
        _compare(backend, _OneProduct(), kind)
    _compare(backend, _OpsOfHeads(), Type.F32)
    for key, logits in enumerate(_compare(backend, _EveryOp(), Type.F32)):
        if backend.draw(logits, 1.0, -np.inf, key) != reference.draw(logits, 1.0, -np.inf, key):
            sys.exit("the self-check failed for the draw")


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


def _compare(backend: CpuBackend, architecture: Architecture, kind: Type) -> FloatArray:
    inventory, rows = Inventory(architecture), architecture.max_positions
    tensors = {}
    for weight in inventory.weights().values():
        if isinstance(weight, Vector):
            tensors[weight.name] = random_tensor(weight.name, (weight.size,), Type.F32)
        else:
            shape = weight.outputs, weight.inputs
            tensors |= {part.name: random_tensor(part.name, shape, kind) for part in weight.parts()}
    capacity = Capacity(rows=rows, positions=rows, pages=ceil_div(rows, PAGE_TOKENS))
    tokens = [row % architecture.vocab_size for row in range(rows)]
    batch = [Segment(tokens, start=0, pages=range(capacity.pages)[::-1], outputs=rows)]
    expected = reference.ReferenceProgram(architecture, tensors).run(batch)
    for quantization, tolerance in _TOLERANCES.items():
        plan = WeightPlan(backend.pool.library.isa, inventory, tensors, quantization)
        weights = np.frombuffer(b"".join(pack(plan, threads=1)), np.uint8)
        program = CpuProgram(backend.pool, architecture, PackedWeights(plan, weights), capacity)
        error = np.linalg.norm(program.run(batch) - expected) / np.linalg.norm(expected)
        if not error < tolerance:
            sys.exit(f"the self-check failed for {kind.name}, off by {error:.2g}")
    return expected
