"""What a family must say about itself."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from outrider.core.ops import Activation
from outrider.models.binding import GGUF_NAMING, Naming
from outrider.models.spec import Spec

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
    """

    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True)

    naming: ClassVar[Naming]
    gguf_architecture: ClassVar[str | None] = None
    gguf_naming: ClassVar[Naming] = GGUF_NAMING

    @abstractmethod
    def spec(self) -> Spec:
        """Raises `ValueError` if the fields contradict each other."""


def windowed_layers(types: LayerTypes | None, otherwise: range) -> tuple[int, ...]:
    if types is None:
        return tuple(otherwise)
    return tuple(layer for layer, kind in enumerate(types) if kind == "sliding_attention")
