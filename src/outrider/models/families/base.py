"""What a family must say about itself."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from outrider.models.binding import GGUF_NAMING, Naming
from outrider.models.config import ModelConfig
from outrider.models.ops import Activation
from outrider.weights.checkpoint import Checkpoint

Count = Annotated[int, Field(gt=0, le=4096)]
CountOrZero = Annotated[int, Field(ge=0, le=4096)]
Size = Annotated[int, Field(gt=0, lt=2**31)]
Epsilon = Annotated[float, Field(gt=0, le=1)]
LayerTypes = list[Literal["full_attention", "sliding_attention"]]
ActivationName = Literal["silu", "swish", "gelu_new", "gelu_pytorch_tanh", "relu"]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
}


class Family(BaseModel):
    """Its fields are those of its config.json, with the defaults that transformers gives them.

    Attributes:
        naming: Of the tensors in a Hugging Face folder.
        gguf_architecture: What GGUF files call it, if they can hold it.
        gguf_naming: Of the tensors in those.
        quantizations: The `quant_method`s whose tensors `adapted` can read.
    """

    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True)

    naming: ClassVar[Naming]
    gguf_architecture: ClassVar[str | None] = None
    gguf_naming: ClassVar[Naming] = GGUF_NAMING
    quantizations: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """Fields that only this family reads from a GGUF file. The keys have lost their prefix."""
        return {}

    def naming_in(self, checkpoint: Checkpoint) -> Naming:
        return self.gguf_naming if checkpoint.is_gguf else self.naming

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """With its tensors in the shapes and the values that the decoder uses. It reads none."""
        return checkpoint

    @abstractmethod
    def spec(self) -> ModelConfig:
        """Raises `ValueError` if the fields contradict each other."""


def windowed_layers(types: LayerTypes | None, count: int, otherwise: range) -> tuple[int, ...]:
    if types is None:
        return tuple(otherwise)
    if len(types) < count:  # a head's config may keep the longer list of its target
        raise ValueError(f"layer_types must have an entry for each of {count} layers")
    return tuple(layer for layer, kind in enumerate(types) if kind == "sliding_attention")
