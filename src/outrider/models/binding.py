"""Finds the decoder's weights among a checkpoint's tensors, however these are named and fused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from outrider.api.errors import ModelError
from outrider.models.config import ModelConfig
from outrider.models.ops import Matrix, Vector
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

Weight = Matrix | Vector
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.|$)")
_KIND = re.compile(r"\.(weight|bias)$")


class _Address(NamedTuple):
    """A name, taken apart. `module` has a # for each of the `numbers`: a layer, and an expert."""

    module: str
    numbers: list[int]
    kind: str

    @classmethod
    def of(cls, name: str) -> "_Address":
        kind, numbers = _KIND.search(name), [int(number) for number in _NUMBER.findall(name)]
        return cls(_NUMBER.sub("#", _KIND.sub("", name)), numbers, kind[1] if kind else "weight")

    def names_for(self, modules: str) -> list[str]:
        block = f"blk.{self.numbers[0]}." if self.numbers else ""
        names = (m if "." in m else f"{m}.{self.kind}" for m in modules.split())
        return [name if name.startswith("blk.") else block + name for name in names]


@dataclass(frozen=True)
class Naming:
    """
    Attributes:
        modules: For each stored module, with # for its numbers, the decoder's modules that it
            holds, one after another. Experts may be stacked in one tensor.
        prefixes: What may stand before those names, in order.
        unused: Modules to pass over.
        other_parts: How the modules begin that are not the decoder's, such as a vision tower's.
        transposed: The matrices of the layers are stored as [inputs, outputs].
        native: Any other module goes by the decoder's own name.
        interleaved: In queries and keys, the features that turn together are neighbours.
    """

    modules: Mapping[str, str]
    prefixes: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()
    other_parts: tuple[str, ...] = ()
    transposed: bool = False
    native: bool = False
    interleaved: bool = False

    def plus(self, modules: Mapping[str, str]) -> "Naming":
        """These come first, and win."""
        return replace(self, modules={**modules, **self.modules, **modules})

    def passes_over(self, address: _Address) -> bool:
        return address.module in self.unused or address.module.startswith(self.other_parts)

    def held_in(self, checkpoint: Checkpoint) -> set[str]:
        """The names of all the decoder's weights that it holds."""
        return {own for name in checkpoint.tensors for own in self.held_by(self.address(name))}

    def held_by(self, address: _Address) -> list[str]:
        """The names of the decoder's weights."""
        own = address.module.removeprefix("blk.#.") if self.native else ""
        return address.names_for(self.modules.get(address.module, own))

    def address(self, stored_name: str) -> _Address:
        for prefix in self.prefixes:
            stored_name = stored_name.removeprefix(prefix)
        return _Address.of(stored_name)

    def stored_name(self, weight: Weight, expert: int) -> str:
        """What the checkpoint would most likely call it."""
        address = _Address.of(weight.name)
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
    unused=("rope_freqs", "rope_factors_long", "rope_factors_short"),  # they count as config
    native=True,
)


def bind(
    checkpoint: Checkpoint, naming: Naming, spec: ModelConfig, weights: Mapping[str, Weight]
) -> dict[str, StoredTensor]:
    """A tensor for each weight and expert. Any that is missing, misshapen or extra is refused."""
    bound: dict[str, StoredTensor] = {}
    spare_layers = range(spec.layers, spec.layers + spec.spare_layers)
    for tensor in checkpoint.tensors.values():
        address = naming.address(tensor.name)
        if naming.passes_over(address) or any(n in spare_layers for n in address.numbers[:1]):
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
            turns = naming.interleaved and (".attn_q." in name or ".attn_k." in name)
            bound[name] = replace(part, interleaved_head_size=spec.head_size) if turns else part
    _require_all(checkpoint.name, naming, weights, bound)
    return bound


def _weights_in(address: _Address, naming: Naming, weights: Mapping[str, Weight]) -> list[Weight]:
    """Nothing, unless the decoder has a use for all that a tensor of this name holds."""
    names = naming.held_by(address)
    if not all(name in weights for name in names):
        return []
    held = [weights[name] for name in names]
    match address.numbers, held:
        case [_, expert], [Matrix() as stack]:
            return [stack.of_expert(expert)] if expert < stack.experts else []
    return held


def _shape_of(weights: Sequence[Weight]) -> tuple[int, ...]:
    """Of a tensor that holds these."""
    first = weights[0]
    rows = sum(each.outputs if isinstance(each, Matrix) else each.size for each in weights)
    if isinstance(first, Vector):
        return (rows,)
    return (first.experts, rows, first.inputs) if first.experts else (rows, first.inputs)


def _parts(weight: Weight) -> Iterator[Weight]:
    return weight.parts() if isinstance(weight, Matrix) else iter([weight])


def _split(tensor: StoredTensor, held: Sequence[Weight]) -> Iterator[tuple[str, StoredTensor]]:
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
