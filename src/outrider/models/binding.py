"""Finds the decoder's weights among a checkpoint's tensors, however these are named and fused."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.models.specs import Matrix, Vector
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

Weight = Matrix | Vector
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.|$)")
_KIND = re.compile(r"\.(weight|bias)$")


class _Address(NamedTuple):
    """A tensor's name, parsed. `module` has a # for each of the `numbers`: layer, then expert."""

    module: str
    numbers: list[int]
    kind: str

    def names_for(self, modules: str) -> list[str]:
        block = f"blk.{self.numbers[0]}." if self.numbers else ""
        names = (m if "." in m else f"{m}.{self.kind}" for m in modules.split())
        return [name if name.startswith("blk.") else block + name for name in names]


@dataclass(frozen=True)
class Naming:
    """How a checkpoint's tensors map to the decoder's weights."""

    # Each stored module, with # for its numbers, and the decoder's modules that are fused in it.
    # Experts may be stacked in one tensor.
    modules: Mapping[str, str]
    prefixes: tuple[str, ...] = ()  # What may stand before the stored names, in order.
    unused: tuple[str, ...] = ()  # Modules to ignore.
    other_parts: tuple[str, ...] = ()  # Prefixes of modules to ignore, such as a vision tower's.
    transposed: bool = False  # The layers' matrices are stored as [inputs, outputs].
    native: bool = False  # A module that is not listed has the decoder's own name.
    interleaved_head_size: int = 0  # The `StoredTensor` field, for the queries and keys.

    def plus(self, modules: Mapping[str, str]) -> "Naming":
        """Return a copy with more modules, which come first and override those of the same name."""
        return replace(self, modules={**modules, **self.modules, **modules})

    def held_in(self, checkpoint: Checkpoint) -> set[str]:
        """Return the names of all the decoder's weights that a checkpoint holds."""
        return {own for name in checkpoint.tensors for own in self.held_by(self.address(name))}

    def held_by(self, address: _Address) -> list[str]:
        """Return the names of the decoder's weights that one tensor holds."""
        own = address.module.removeprefix("blk.#.") if self.native else ""
        return address.names_for(self.modules.get(address.module, own))

    def address(self, name: str) -> _Address:
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        kind, numbers = _KIND.search(name), [int(number) for number in _NUMBER.findall(name)]
        module = _NUMBER.sub("#", _KIND.sub("", name))
        return _Address(module, numbers, kind[1] if kind else "weight")

    def stored_name(self, weight: Weight, expert: int) -> str:
        """Guess what the checkpoint would call a weight, for an error message."""
        address = self.address(weight.name)
        for module, held in self.modules.items():
            names = address.names_for(held)
            if weight.name in names and not (self.native and len(names) > 1):
                name = module.replace("#", "{}").format(*address.numbers, expert)
                return name if "." in held else f"{name}.{address.kind}"
        return weight.name


GGUF_NAMING = Naming(
    {
        "blk.#.attn_qkv": "attn_q attn_k attn_v",
        "blk.#.ffn_gate_up_exps": "ffn_gate_exps ffn_up_exps",
    },
    unused=("rope_freqs", "rope_factors_long", "rope_factors_short"),  # These count as config.
    native=True,
)


def bind(
    checkpoint: Checkpoint,
    naming: Naming,
    weights: Mapping[str, Weight],
    skipped_layers: Container[int] = (),
) -> dict[str, StoredTensor]:
    """Find the tensor of each weight and expert, and refuse any missing, misshapen or extra one."""
    bound: dict[str, StoredTensor] = {}
    for tensor in checkpoint.tensors.values():
        address = naming.address(tensor.name)
        ignored = address.module in naming.unused or address.module.startswith(naming.other_parts)
        if ignored or any(n in skipped_layers for n in address.numbers[:1]):
            continue
        held = _weights_in(address, naming, weights)
        if not held:
            raise ModelError(
                f"{checkpoint.name} holds the tensor {tensor.name}, "
                "for which its config has no place"
            )
        transposed = naming.transposed and bool(address.numbers) and isinstance(held[0], Matrix)
        tensor.require_shape(checkpoint.name, _shape_of(held)[:: -1 if transposed else 1])
        for name, part in _split(tensor.transposed() if transposed else tensor, held):
            if name in bound:
                raise ModelError(f"{checkpoint.name}: {tensor.name} repeats {bound[name].name}")
            if ".attn_q." in name or ".attn_k." in name:
                part = replace(part, interleaved_head_size=naming.interleaved_head_size)
            bound[name] = part
    _require_all(checkpoint.name, naming, weights, bound)
    return bound


def _weights_in(address: _Address, naming: Naming, weights: Mapping[str, Weight]) -> list[Weight]:
    """Return the weights that a tensor holds, or none if the decoder lacks any of them."""
    names = naming.held_by(address)
    if not all(name in weights for name in names):
        return []
    held = [weights[name] for name in names]
    match address.numbers, held:
        case [_, expert], [Matrix() as stack]:
            return [stack.of_expert(expert)] if expert < stack.experts else []
    return held


def _shape_of(weights: Sequence[Weight]) -> tuple[int, ...]:
    """Return the shape of a tensor in which these weights are fused."""
    first = weights[0]
    rows = sum(each.outputs if isinstance(each, Matrix) else each.size for each in weights)
    if isinstance(first, Vector):
        return (rows,)
    return (first.experts, rows, first.inputs) if first.experts else (rows, first.inputs)


def _parts(weight: Weight) -> Iterator[Weight]:
    return weight.parts() if isinstance(weight, Matrix) else iter([weight])


def _split(tensor: StoredTensor, held: Sequence[Weight]) -> Iterator[tuple[str, StoredTensor]]:
    if len(held) == 1 and len(tensor.shape) < 3:
        yield held[0].name, tensor  # Most are like this, and a model may have 70,000.
        return
    row = 0
    for of_one_expert in zip(*map(_parts, held), strict=True):
        for weight in of_one_expert:
            shape = _shape_of([weight])
            yield weight.name, tensor.part(row, shape)
            row += shape[0]


def _require_all(
    model: str, naming: Naming, weights: Mapping[str, Weight], bound: Mapping[str, StoredTensor]
) -> None:
    for weight in weights.values():
        types = set()
        for expert, part in enumerate(_parts(weight)):
            if part.name not in bound:
                name = naming.stored_name(weight, expert)
                raise ModelError(f"{model} lacks the tensor {name}, which its config calls for")
            types.add(bound[part.name].type)
            if len(types) > 1:
                name = bound[part.name].name
                raise ModelError(f"{model}: {name} differs in type from the other experts")
