"""Run as a child process: compiles the kernels, checks them, and prints their object code."""

import sys

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from outrider.backends import reference
from outrider.backends.cpu.backend import CpuBackend
from outrider.backends.cpu.formats import NATIVE_TYPES
from outrider.backends.cpu.kernels.attention import CHUNK
from outrider.backends.cpu.kernels.catalogue import all_kernels
from outrider.backends.cpu.packing import WeightPlan
from outrider.backends.cpu.program import CpuProgram
from outrider.core.arrays import ceil_div
from outrider.core.backend import Capacity
from outrider.core.batch import PAGE_TOKENS, Segment
from outrider.core.config import Quantization
from outrider.core.inventory import Inventory
from outrider.core.ops import Attention, Matrix, Ops, Tensor, Vector
from outrider.jit.code_cache import hand_over
from outrider.jit.compiler import Library, compile_kernels
from outrider.jit.instruction_sets import FASTEST_FIRST
from outrider.weights.tensor import StoredTensor

# Two heads of whole sweeps and a remainder, and a context in which one part has two chunks.
_WIDTH, _HEAD_SIZE, _ROWS = 160, 80, 4 * CHUNK + 3
_PAGES = ceil_div(_ROWS, PAGE_TOKENS)
_TOLERANCES: dict[Quantization | None, float] = {"none": 1e-4, None: 0.05}


class _EveryOp:
    vocab_size = _WIDTH
    max_positions = _ROWS

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        a, b, c = (Matrix(name, _WIDTH, _WIDTH) for name in "abc")
        x = ops.embed(a)
        queries, keys, values = ops.linears(ops.rms_norm(x, Vector("g", _WIDTH), 1e-5), a, b, c)
        layer = Attention(0, 2, 2, _HEAD_SIZE, (0.5,) * (_HEAD_SIZE // 2))
        mixed = ops.attend(queries, keys, values, layer)
        gate, up = ops.linears(ops.output_rows(ops.linear(mixed, b, residual=x)), b, c)
        return ops.linear(ops.swiglu(gate, up), a)


def check(library: Library) -> None:
    """Compare a small model with the reference, in every weight type and precision."""
    backend, architecture = CpuBackend(library, threads=1), _EveryOp()
    inventory, capacity = (
        Inventory(architecture),
        Capacity(rows=_ROWS, positions=_ROWS, pages=_PAGES),
    )
    batch = [
        Segment(
            [row % _WIDTH for row in range(_ROWS)],
            start=0,
            pages=range(_PAGES)[::-1],
            outputs=_ROWS,
        )
    ]
    for kind in NATIVE_TYPES:
        tensors = {name: _random(name, shape, kind) for name, shape in inventory.shapes().items()}
        expected = reference.ReferenceProgram(architecture, tensors).run(batch)
        for quantization, tolerance in _TOLERANCES.items():
            plan = WeightPlan(library.isa, inventory, tensors, quantization)
            weights = np.frombuffer(b"".join(plan.pack(1, lambda _: None)), np.uint8)
            program = CpuProgram(backend.pool, architecture, plan, weights, capacity)
            error = np.linalg.norm(program.run(batch) - expected) / np.linalg.norm(expected)
            if not error < tolerance:
                sys.exit(f"the self-check failed for {kind.name}, off by {error:.2g}")
    for key, logits in enumerate(expected):
        if backend.draw(logits, 1.0, -np.inf, key) != reference.draw(logits, 1.0, -np.inf, key):
            sys.exit("the self-check failed for the draw")


def _random(name: str, shape: tuple[int, ...], kind: Type) -> StoredTensor:
    values = np.random.default_rng(ord(name)).normal(0, 0.125, shape).astype(np.float32)
    kind = kind if len(shape) == 2 else Type.F32
    data = quants.quantize(values, kind).tobytes()
    return StoredTensor(
        name=name, type=kind, shape=shape, read=lambda start, count: data[start : start + count]
    )


def main(isa_name: str) -> None:
    isa = FASTEST_FIRST[isa_name]
    kernels = all_kernels(isa)
    code = compile_kernels(kernels, isa)
    check(Library(kernels, isa, code))
    hand_over(code)


if __name__ == "__main__":
    main(sys.argv[1])
