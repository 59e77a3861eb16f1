"""Finds a folder's quantized modules, and joins the tensors of each into one `weight`.

A module is judged by its tensors, since published configs misstate which modules are quantized.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.weights.folders import byte_matrices, nvfp4, packed_columns, packed_rows
from outrider.weights.folders.entry import FolderEntry
from outrider.weights.folders.quantization_config import ACT_ORDER, DeclaredQuantization
from outrider.weights.tensor import StoredTensor


class _ModuleFormat(NamedTuple):
    label: str
    join: Callable[..., StoredTensor]
    # The module's tensors with the types that each may have, in the order that `join` takes them.
    needed: Mapping[str, tuple[str, ...]]
    optional: Mapping[str, tuple[str, ...]] = {}

    def misfits(self, parts: Mapping[str, str]) -> int:
        """Count the tensors that a module lacks, or has beyond or against this format."""
        known = {**self.needed, **self.optional}
        wrong = sum(dtype not in known.get(part, ()) for part, dtype in parts.items())
        return wrong + len(self.needed.keys() - parts.keys()) + len(parts.keys() - known.keys())


_FLOATS, _E4M3, _WORDS = ("F32", "F16", "BF16"), ("F8_E4M3",), ("I32",)
_FP8_SCALES = (*_FLOATS, "F8_E8M0", "U8")
_FORMATS = (
    _ModuleFormat("FP8", byte_matrices.joined, {"weight": _E4M3, "weight_scale": _FP8_SCALES}),
    _ModuleFormat("FP8", byte_matrices.joined, {"weight": _E4M3, "weight_scale_inv": _FP8_SCALES}),
    _ModuleFormat(
        "ModelOpt's NVFP4",
        partial(nvfp4.joined, divides=False),
        {"weight": ("U8",), "weight_scale": _E4M3, "weight_scale_2": ("F32",)},
    ),
    _ModuleFormat(
        "compressed-tensors' NVFP4",
        partial(nvfp4.joined, divides=True),
        {"weight_packed": ("U8",), "weight_scale": _E4M3, "weight_global_scale": ("F32",)},
    ),
    _ModuleFormat(
        "int8",
        byte_matrices.joined,
        {"weight": ("I8",), "weight_scale": _FLOATS},
        {"weight_zero_point": ("I8",)},
    ),
    _ModuleFormat(
        "compressed-tensors' pack-quantized format",
        packed_rows.joined,
        {"weight_packed": _WORDS, "weight_scale": _FLOATS, "weight_shape": ("I64", "I32")},
        {"weight_zero_point": _WORDS},
    ),
    _ModuleFormat(
        "AWQ or GPTQ",
        packed_columns.joined,
        {"qweight": _WORDS, "scales": _FLOATS, "qzeros": _WORDS},
        {"g_idx": _WORDS},
    ),
)
_ACT_ORDER_PART = "weight_g_idx"
_PARTS = {part for each in _FORMATS for part in (*each.needed, *each.optional)} | {_ACT_ORDER_PART}
# A stack of experts is a bare parameter, with no module to hold its scales.
_STACK = re.compile(r"(.+\.experts\.[a-z_]+_proj)(_scale_inv)?")
_TABLE_SHARD = re.compile(r"(.+)\.shard_[0-9]+")
# No family runs these, and some have rows of 4304, which no quantized type here can hold.
_TOWER = re.compile(r"(model\.)?(visual|vision_tower|audio_tower)\.")
# Other runtimes round activations and the KV cache with these. Ours take their scales as they run.
_UNUSED = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".input_scale_ub"),
    *(".activation_scale", "_proj_activation_scale", ".output_scale", ".output_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)


def is_unused(entry: FolderEntry) -> bool:
    is_in_tower = bool(_TOWER.match(entry.name))
    return entry.name.endswith(_UNUSED) or (is_in_tower and is_quantized_part(entry))


def is_quantized_part(entry: FolderEntry) -> bool:
    _, part = _place(entry)
    return entry.dtype in ("U8", "I8", *_E4M3) if part == "weight" else part in _PARTS


def joined(
    label: str, entries: Iterable[FolderEntry], declared: DeclaredQuantization
) -> list[StoredTensor]:
    """Join each module's tensors, which may come from different shards."""
    weights = defaultdict[str, dict[str, FolderEntry]](dict)
    for entry in entries:
        name, part = _place(entry)
        weights[name][part] = entry
    _share_scales_of_tables(weights)
    try:
        return [_weight(name, parts, declared) for name, parts in weights.items()]
    except ModelError as error:
        raise ModelError(f"{label}: {error}") from None


def _place(entry: FolderEntry) -> tuple[str, str]:
    """Return the name of the weight that a tensor belongs to, and which part of it this is."""
    if stack := _STACK.fullmatch(entry.name):
        return stack[1], f"weight{stack[2] or ''}"
    module, _, part = entry.name.rpartition(".")
    return f"{module}.weight", part


def _share_scales_of_tables(weights: dict[str, dict[str, FolderEntry]]) -> None:
    """Give each shard of a large embedding table the one scale that is stored for all of them."""
    tables = set()
    for name, parts in weights.items():
        shard = _TABLE_SHARD.fullmatch(name.removesuffix(".weight"))
        if shard and len(parts) == 1 and (table := f"{shard[1]}.weight") in weights:
            parts.update(weights[table] | parts)
            tables.add(table)
    for table in tables:
        del weights[table]


def _weight(
    name: str, parts: Mapping[str, FolderEntry], declared: DeclaredQuantization
) -> StoredTensor:
    module = name.removesuffix(".weight")
    if _ACT_ORDER_PART in parts:
        raise ModelError(f"tensor {parts[_ACT_ORDER_PART].name} shows {ACT_ORDER}")
    nearest, fits = _nearest_format(frozenset((part, each.dtype) for part, each in parts.items()))
    if not fits:
        found = {part: (entry.dtype,) for part, entry in parts.items()}
        raise ModelError(
            f"{module} has the quantized tensors {_listed(found)}, "
            f"but {nearest.label} needs {_listed(nearest.needed)}"
        )
    if empty := next((entry for entry in parts.values() if 0 in entry.shape), None):
        raise ModelError(f"tensor {empty.name} is empty")
    return nearest.join(name, declared, *map(parts.get, (*nearest.needed, *nearest.optional)))


@lru_cache  # The largest models have 70,000 modules, of a few kinds.
def _nearest_format(dtypes: frozenset[tuple[str, str]]) -> tuple[_ModuleFormat, bool]:
    nearest = min(_FORMATS, key=lambda each: each.misfits(dict(dtypes)))
    return nearest, not nearest.misfits(dict(dtypes))


def _listed(dtypes: Mapping[str, tuple[str, ...]]) -> str:
    return ", ".join(f"{part} ({' or '.join(each)})" for part, each in sorted(dtypes.items()))
