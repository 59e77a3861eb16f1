"""The base class of model families."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from outrider.models.binding import GGUF_NAMING, Naming
from outrider.models.config import ModelConfig
from outrider.models.layer import Layer, NormConfig, Sublayer
from outrider.models.rope import Context
from outrider.models.row_order import RowOrder, reordered
from outrider.models.specs import Activation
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
    """The fields of a family's config.json, with the defaults that transformers gives them.

    Its methods turn those into the decoder's parts, and raise `ValueError` if they conflict.
    """

    model_config = ConfigDict(allow_inf_nan=False, validate_by_name=True)

    naming: ClassVar[Naming]  # The tensors' names in a Hugging Face folder.
    gguf_naming: ClassVar[Naming] = GGUF_NAMING
    # A family whose norms lie elsewhere than Llama's names a subclass.
    layer_type: ClassVar[type[Layer]] = Layer
    gguf_architecture: ClassVar[str | None] = None  # None if GGUF files cannot hold the family.
    # Whether llama.cpp's converter reorders the value heads of its recurrent layers.
    gguf_tiles_value_heads: ClassVar[bool] = False
    quantizations: ClassVar[tuple[str, ...]] = ()  # The `quant_method`s that `adapted` can read.

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Context
    tie_word_embeddings: bool = True

    @abstractmethod
    def norm(self) -> NormConfig: ...

    @abstractmethod
    def attention(self, number: int) -> Sublayer: ...

    @abstractmethod
    def ffn(self, number: int) -> Sublayer: ...

    def layer(self, number: int) -> Layer:
        return self.layer_type(
            number=number,
            hidden_size=self.hidden_size,
            max_positions=self.max_positions,
            norm=self.norm(),
            attention=self.attention(number),
            ffn=self.ffn(number),
        )

    def decoder_config(self) -> ModelConfig:
        return ModelConfig(
            vocab_size=self.vocab_size,
            max_positions=self.max_positions,
            hidden_size=self.hidden_size,
            layers=tuple(map(self.layer, range(self.num_hidden_layers))),
            final_norm=self.norm(),
            tied=self.tie_word_embeddings,
        )

    @cached_property
    def config(self) -> ModelConfig:
        """The result of `decoder_config`, which is built only once."""
        return self.decoder_config()

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @property
    def mtp_layers(self) -> int:
        """How many more layers the checkpoint may hold, for multi-token prediction."""
        return 0

    @classmethod
    def gguf_fields(cls, metadata: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the fields that only this family reads from GGUF's unprefixed metadata."""
        return {}

    def completed_by(self, checkpoint: Checkpoint) -> Self:
        """Return the family with the settings that a checkpoint keeps among its tensors."""
        return self

    def row_order(self, module: str) -> RowOrder | None:
        """Return the order of a stored module's rows, if it differs. Adapters follow it too."""
        return None

    def naming_in(self, checkpoint: Checkpoint) -> Naming:
        return self.gguf_naming if checkpoint.is_gguf else self.naming

    def adapted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Give the tensors the shapes and values that the decoder uses, without reading them."""
        tensors = dict(checkpoint.tensors)
        for name, tensor in tensors.items():
            order = self.row_order(name.rpartition(".")[0])
            if order is not None and len(order) == tensor.shape[0]:  # `bind` refuses any other
                tensors[name] = reordered(tensor, order)
        return replace(checkpoint, tensors=tensors)

    def _slides(self, number: int, types: LayerTypes | None, otherwise: bool) -> bool:
        """Return whether `layer_types` gives a layer the sliding window."""
        if types is None:
            return otherwise
        # A draft head's config may keep the longer list of its target.
        if len(types) < (count := self.num_hidden_layers):
            raise ValueError(f"layer_types must have an entry for each of {count} layers")
        return types[number] == "sliding_attention"
