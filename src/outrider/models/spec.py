"""All that tells one decoder from another. The defaults are Llama's."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from outrider.core.ops import Activation, Routing
from outrider.models.rope import Rope

_LARGEST_HEAD = 4096


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """Experts in place of the feed-forward block, in `layers`.

    Attributes:
        inner_size: Of one expert.
        shared_size: Of an ordinary feed-forward block that every row also goes through.
        shared_gate: That block's result is multiplied by the sigmoid of a projection.
        biased: The routing has a bias.
        linear_biases: So have the router's matrix and the experts'.
    """

    routing: Routing
    layers: Collection[int]
    inner_size: int
    shared_size: int = 0
    shared_gate: bool = False
    biased: bool = False
    linear_biases: bool = False

    def __post_init__(self) -> None:
        routing = self.routing
        if routing.experts % routing.groups or routing.chosen_groups > routing.groups:
            raise ValueError(
                f"{routing.experts} experts do not make {routing.groups} groups, "
                f"of which {routing.chosen_groups} are chosen"
            )
        eligible = routing.experts // routing.groups * routing.chosen_groups
        if routing.chosen > eligible:
            raise ValueError(f"a token cannot go to {routing.chosen} of {eligible} experts")


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """A `DeltaRule` in place of attention, in `layers`."""

    layers: Collection[int]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    length: int
    tiled: bool = False

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """
    Attributes:
        embedding_size: If it differs from `hidden_size`, matrices map one to the other.
        first_position: With learned positions, the row of their table for position 0.
        layer_norm: Norms are centered and have a bias.
        norm_first: A block's norm comes before it, and not after its sum with the residual.
        qk_norm: Each head of the queries and keys has an RMS norm.
        attention_gate: Attention's result is multiplied by the sigmoid of a projection.
        gated: The feed-forward block has a gate.
        attention_scale: By default, one over the root of the head's size.
        scale_by_depth: Layer n divides that by n + 1.
        window: The positions that a query sees in `windowed_layers`.
        spare_layers: The checkpoint may hold this many more, which predict further tokens.
    """

    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied: bool
    rope: Rope | None = None
    embedding_size: int | None = None
    first_position: int | None = None
    layer_norm: bool = False
    norm_first: bool = True
    final_norm: bool = True
    qk_norm: bool = False
    attention_gate: bool = False
    sinks: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    gated: bool = True
    activation: Activation = "silu"
    attention_scale: float | None = None
    scale_by_depth: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    window: int | None = None
    windowed_layers: Collection[int] = ()
    mixture: Mixture | None = None
    recurrence: Recurrence | None = None
    spare_layers: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not 0 < self.head_size <= _LARGEST_HEAD:
            raise ValueError(f"a head of {self.head_size} features is not supported")
        if self.rope and self.rope.size > self.head_size:
            raise ValueError(f"cannot rotate {self.rope.size} of {self.head_size} features")


def with_experts(spec: Spec, experts: int, chosen: int) -> Spec:
    """In every layer, each of the size of the block that they replace."""
    routing = Routing(experts=experts, chosen=chosen)
    mixture = Mixture(routing=routing, layers=range(spec.layers), inner_size=spec.inner_size)
    return replace(spec, mixture=mixture)
