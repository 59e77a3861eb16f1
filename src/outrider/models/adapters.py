"""Fits a LoRA adapter to the decoder's matrices, however its files name, fuse and order them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.api.errors import ModelError
from outrider.models.attention.delta import GatedDeltaNet
from outrider.models.binding import Naming
from outrider.models.decoder import Decoder
from outrider.models.families.base import Family
from outrider.models.families.llama import LlamaLike
from outrider.models.inventory import Inventory
from outrider.models.layer import Sublayer
from outrider.models.ops import Architecture
from outrider.models.registry import read_family
from outrider.models.specs import Matrix
from outrider.system.arrays import FloatArray
from outrider.weights.adapters.stored import StoredAdapter, StoredPair
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import FLOAT_TYPES
from outrider.weights.tensor import StoredTensor

# llama.cpp's converters write these families as Llama, and so reorder their queries and keys.
_WRITTEN_AS_LLAMA = ("mistral", "mixtral")
# How far a row may be from its copy, as a share of its length.
_ROUNDING, _QUANTIZATION_NOISE, _COMPARED_ROWS = 0.02, 0.4, 1024
_Order = NDArray[np.intp]


class LowRank(NamedTuple):
    """Adds `b @ a` to a matrix, at scale 1. `a` is [rank, inputs], and `b` [outputs, rank]."""

    a: FloatArray
    b: FloatArray


AdapterWeights = Mapping[Matrix, LowRank]


class _Part(NamedTuple):
    """One matrix's share of a stored pair: these `rows` of B, and these `columns` of A."""

    pair: StoredPair
    rows: _Order
    columns: _Order


@dataclass(frozen=True)
class Adapter:
    """An adapter that is known to fit its base model, and has not been read yet."""

    stored: StoredAdapter
    parts: Mapping[Matrix, _Part]
    frozen: Mapping[Matrix, StoredTensor]

    @property
    def size(self) -> int:
        """Return its bytes in float32, which is the most that any back end keeps."""
        return sum(4 * p.pair.a.shape[0] * (m.inputs + m.outputs) for m, p in self.parts.items())

    def require_unchanged(self, base: Mapping[str, StoredTensor]) -> None:
        """Refuse a saved matrix that is not the base's, as when new tokens were given rows."""
        for matrix, saved in self.frozen.items():
            own = base[matrix.name]
            tolerance = _ROUNDING if own.type in FLOAT_TYPES else _QUANTIZATION_NOISE
            for first in range(0, matrix.outputs, _COMPARED_ROWS):
                shape = min(_COMPARED_ROWS, matrix.outputs - first), matrix.inputs
                ours, theirs = (each.part(first, shape).floats() for each in (own, saved))
                errors, sizes = (np.linalg.norm(x, axis=1) for x in (ours - theirs, ours))
                if len(changed := np.flatnonzero(errors > tolerance * sizes + 1e-6)):
                    raise ModelError(
                        f"{self.stored.name} changes the base's own weights for token "
                        f"{first + changed[0]} in {saved.name}; merge the adapter into its base"
                    )

    def read(self) -> AdapterWeights:
        weights = {}
        for matrix, ((a, b, factor), rows, columns) in self.parts.items():
            with np.errstate(over="ignore"):
                b.require_finite(scaled := b.floats()[rows] * np.float32(factor))
            weights[matrix] = LowRank(a.floats().take(columns, axis=1), scaled)
        return weights


def adaptable_matrices(architecture: Architecture) -> list[Matrix]:
    """List the linear layers' matrices. Stacks of experts or of heads are not among them."""
    groups = Inventory(architecture).groups
    return list(dict.fromkeys(m for group in groups for m in group if not m.experts))


def fit_adapter(stored: StoredAdapter, base: Checkpoint, decoder: Decoder) -> Adapter:
    """Refuse any module or shape that the base model lacks, from the files' headers alone."""
    model_type, family = read_family(base)
    naming = _naming_in(stored, base.name, model_type, family)
    misfit = f"{stored.name} does not fit {base.name}"
    tiled = bool(stored.gguf_architecture) and family.gguf_tiles_value_heads
    matrices = {matrix.name: matrix for matrix in adaptable_matrices(decoder)}
    matrices.pop(decoder.embedding.name, None)
    matrices["output.weight"] = decoder.output
    parts: dict[Matrix, _Part] = {}
    for module, pair in stored.pairs.items():
        address = naming.address(f"{module}.weight")
        if address.module.startswith(naming.other_parts):
            continue
        names = naming.held_by(address)
        if any("_exps." in name for name in names):
            raise ModelError(f"{stored.name} adapts {module}, and experts cannot be adapted")
        if not names or not all(name in matrices for name in names):
            raise ModelError(f"{misfit}, which has no linear layer {module} that can be adapted")
        held = [matrices[name] for name in names]
        shape = [sum(matrix.outputs for matrix in held), held[0].inputs]
        if (found := [pair.b.shape[0], pair.a.shape[1]]) != shape:
            raise ModelError(f"{misfit}: it adapts {module} as {found}, and the model's is {shape}")
        if held[0].name.endswith((".attn_q.weight", ".attn_k.weight")):
            b = replace(pair.b, interleaved_head_size=naming.interleaved_head_size)
            pair = pair._replace(b=b)
        rows, columns = map(np.arange, shape)
        if (order := family.row_order(module)) is not None:
            rows = order
        if address.numbers:
            attention = decoder.config.layers[address.numbers[0]].attention
            rows, columns = _reordered(attention, held, tiled, rows, columns)
        for matrix in held:
            if matrix in parts:
                raise ModelError(f"{stored.name} adapts {module} twice, under different names")
            parts[matrix], rows = (
                _Part(pair, rows[: matrix.outputs], columns),
                rows[matrix.outputs :],
            )
    frozen = {}
    for module, tensor in stored.frozen.items():
        is_head = [*naming.held_by(naming.address(f"{module}.weight"))] == ["output.weight"]
        if not is_head or tensor.shape != (decoder.output.outputs, decoder.output.inputs):
            raise ModelError(f"{misfit}: it replaces the weights of {module}")
        frozen[decoder.output] = tensor
    if not parts:
        raise ModelError(f"{stored.name} adapts nothing of the text model in {base.name}")
    return Adapter(stored, parts, frozen)


def _naming_in(stored: StoredAdapter, base: str, model_type: str, family: Family) -> Naming:
    """An adapter names its modules as a whole model in the same kind of file would."""
    if not (written_for := stored.gguf_architecture):
        return family.naming
    own = "llama" if model_type in _WRITTEN_AS_LLAMA else family.gguf_architecture
    if written_for != own:
        raise ModelError(
            f"{stored.name} was made for the architecture {written_for!r}, "
            f"and {base} has {own or model_type!r}"
        )
    if isinstance(family, LlamaLike) and (family.gguf_interleaves or own == "llama"):
        return replace(family.gguf_naming, interleaved_head_size=family.head_size)
    return family.gguf_naming


def _reordered(
    attention: Sublayer, held: list[Matrix], tiled: bool, rows: _Order, columns: _Order
) -> tuple[_Order, _Order]:
    """Tile the value heads, or group them by key head, if the adapter and its base differ."""
    modules = [matrix.name.split(".")[2] for matrix in held]
    if not isinstance(attention, GatedDeltaNet) or attention.tiled == tiled:
        return rows, columns
    grid = (attention.key_heads, attention.value_heads // attention.key_heads)[:: 1 - 2 * tiled]
    if modules == ["ssm_out"]:
        return rows, _transposed(columns, *grid)
    ordered = []
    for module, matrix in zip(modules, held, strict=True):
        own, rows = np.split(rows, [matrix.outputs])
        queries_and_keys = 2 * attention.key_heads * attention.key_size * (module == "ssm_qkv")
        kept, values = np.split(own, [queries_and_keys])
        ordered += [kept, _transposed(values, *grid) if module.startswith("ssm_") else values]
    return np.concatenate(ordered), columns


def _transposed(indices: _Order, height: int, width: int) -> _Order:
    """Transpose a grid whose cells are equal runs of the indices."""
    return indices.reshape(height, width, -1).swapaxes(0, 1).ravel()
