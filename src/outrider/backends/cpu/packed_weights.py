"""A model's weights as kernels read them: packed a slab at a time, and mapped from the cache."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import xxhash

from outrider.api.errors import starting_threads
from outrider.backends.cpu.formats import LAYOUT_VERSION, PanelFormat
from outrider.backends.cpu.weight_plan import CpuWeightPlan, PackedMatrix
from outrider.backends.weight_tally import tensor_of
from outrider.models.inventory import Group
from outrider.models.specs import Matrix, Vector
from outrider.system.arrays import ByteArray, FloatArray, round_up
from outrider.system.disk_cache import cached
from outrider.system.progress import stage
from outrider.weights.blocks import BLOCK
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import convert
from outrider.weights.tensor import StoredTensor

# Small enough for a slab's float temporaries to stay in the processor's cache.
_SLAB_WEIGHTS = 1 << 18
_SLABS_AHEAD_PER_THREAD = 4


@dataclass(frozen=True)
class PackedWeights:
    """Packed matrices. A draft head takes those that are not in its `plan` from its target's."""

    plan: CpuWeightPlan
    data: ByteArray
    digest: str = ""
    kv_source: "PackedWeights | None" = None

    def parts(self, group: Group) -> list[tuple[PackedMatrix, ByteArray]]:
        if self.kv_source and group not in self.plan.groups:
            return self.kv_source.parts(group)
        parts = self.plan.groups[group]
        return [(part, self.data[part.offset : part.offset + part.size]) for part in parts]

    def vector(self, vector: Vector | None, size: int) -> FloatArray:
        """Read a vector, padded with zeros to `size` and on to a whole block. None is all zeros."""
        padded = np.zeros(round_up(size, BLOCK), np.float32)
        if vector:
            padded[: vector.size] = self.plan.tensors[vector.name].floats()
        return padded

    def biases(self, matrices: Group) -> FloatArray:
        """Lay the matrices' biases side by side, as their results lie, in a row for each expert."""
        rows = max((matrix.experts or 1) if matrix.bias else 1 for matrix in matrices)
        biases = np.hstack([self._bias(matrix, rows) for matrix in matrices])
        return np.broadcast_to(biases, (matrices[0].experts or 1, biases.shape[1]))

    def _bias(self, matrix: Matrix, rows: int) -> FloatArray:
        padded = np.zeros((rows, round_up(matrix.outputs, BLOCK)), np.float32)
        if matrix.bias:
            floats = self.plan.tensors[matrix.bias.name].floats()
            padded[:, : matrix.outputs] = floats.reshape(rows, matrix.outputs)
        return padded


def load_packed(plan: CpuWeightPlan, checkpoint: Checkpoint, threads: int) -> PackedWeights:
    """Map the packed weights from the cache. The file ends in their digest, to spare a read."""
    if not plan.packed:
        return PackedWeights(plan, np.zeros(0, np.uint8))

    def produce() -> Iterator[bytes]:
        digest = xxhash.xxh3_128()
        with stage(f"Packing {checkpoint.name} as {plan.type_names}", plan.size) as advance:
            for slab in pack(plan, threads):
                advance(len(slab))
                digest.update(slab)
                yield slab
        yield digest.digest()

    contents = [
        (matrix, tensor_of(matrix, plan.tensors).interleaved_head_size, packed.format.name)
        for packed in plan.packed
        for matrix in packed.matrices
    ]
    layout = LAYOUT_VERSION, plan.isa.lanes, plan.isa.dots
    stamp = repr((layout, checkpoint.stamp(), contents))
    packed = cached(_cache_name(plan, checkpoint), stamp, produce, plan.size, checkpoint.origin)
    panels, digest = packed[: plan.size], packed[plan.size :]
    return PackedWeights(plan, np.frombuffer(panels, np.uint8), digest.hex())


def _cache_name(plan: CpuWeightPlan, checkpoint: Checkpoint) -> str:
    source = xxhash.xxh3_64_hexdigest(bytes(checkpoint.path.resolve()))
    use = "-float" if plan.full_precision else "-draft" if plan.use == "draft" else ""
    use += "-head" if plan.use == "head" else ""  # which may lie in its target's files
    use += "-pooling" if plan.use == "target" and not plan.has_logits else ""
    return f"weights/{source}-{plan.type_names}{use}-{plan.isa.name}.bin"


def pack(plan: CpuWeightPlan, threads: int) -> Iterator[bytes]:
    with ThreadPoolExecutor(threads) as executor:
        under_way: deque[Future[bytes]] = deque()
        for slab in _slabs(plan):
            with starting_threads():
                under_way.append(executor.submit(_pack_slab, *slab))
            if len(under_way) > _SLABS_AHEAD_PER_THREAD * threads:
                yield under_way.popleft().result()
        yield from (future.result() for future in under_way)


def _slabs(plan: CpuWeightPlan) -> Iterator[tuple[StoredTensor, PanelFormat, int, int]]:
    for packed in plan.packed:
        for matrix in packed.pieces():
            height = round_up(max(1, _SLAB_WEIGHTS // matrix.inputs), BLOCK)
            for first in range(0, matrix.outputs, height):
                last = min(first + height, matrix.outputs)
                yield plan.tensors[matrix.name], packed.format, first, last


def _pack_slab(tensor: StoredTensor, panels: PanelFormat, first: int, last: int) -> bytes:
    rows, inputs = tensor.rows(first, last), tensor.shape[1]
    # Rows of floats or of NVFP4 can end inside a block, and zero bytes are zero in every type.
    missing_bytes = tensor.type.bytes_of(-inputs % BLOCK)
    if missing_bytes or len(rows) % BLOCK:
        rows = np.pad(rows, ((0, -len(rows) % BLOCK), (0, missing_bytes)))
    packed, magnitudes = panels.pack(convert(rows, tensor.type, panels.type))
    tensor.require_finite(magnitudes)
    return packed
