"""All that tells one decoder from another. The defaults are Llama's."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from outrider.models.ops import Activation, Rope, Routing
from outrider.models.rope import RopeConfig

_LARGEST_HEAD = 4096


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """Experts in place of the feed-forward block, in `layers`.

    Attributes:
        inner_size: Of one expert.
        shared_size: Of an ordinary feed-forward block that every row also goes through.
        shared_gate: That block's result is multiplied by the sigmoid of a projection.
        biased: The routing has a bias.
        linear_biases: So have the router's matrix and the experts'.
        beside: The block stays. It, the router and the experts have norms of their own, and each
            expert has a scale.
    """

    routing: Routing
    layers: Collection[int]
    inner_size: int
    shared_size: int = 0
    shared_gate: bool = False
    biased: bool = False
    linear_biases: bool = False
    beside: bool = False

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

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclass(frozen=True, kw_only=True)
class Variant:
    """What one layer has in place of its spec's fields.

    Attributes:
        kv_source: It has no keys and values, and attends over those of this earlier layer.
    """

    inner_size: int
    kv_heads: int
    head_size: int
    rope: RopeConfig
    keys_as_values: bool = False
    kv_source: int | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """
    Attributes:
        embedding_size: If it differs from `hidden_size`, matrices map one to the other.
        first_position: With learned positions, the row of their table for position 0.
        layer_norm: Norms are centered and have a bias.
        norm_first: A block's norm comes before it, and not after its sum with the residual.
        post_norms: A block's result has a norm too, before that sum.
        qk_norm: Each head of the queries and keys has an RMS norm.
        value_norm: So has each of the values.
        keys_as_values: One projection makes both.
        attention_gate: Attention's result is multiplied by the sigmoid of a projection.
        gated: The feed-forward block has a gate.
        attention_scale: By default, one over the root of the head's size.
        scale_by_depth: Layer n divides that by n + 1.
        window: The positions that a query sees in `windowed_layers`.
        logit_cap: Logits are squeezed to within this of zero.
        layer_input_size: Each layer also gets an embedding of the token, with so many features.
        layer_scales: A weight multiplies all that leaves a layer.
        variants: One for each layer, if they differ.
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
    rope: RopeConfig | None = None
    embedding_size: int | None = None
    first_position: int | None = None
    layer_norm: bool = False
    norm_first: bool = True
    final_norm: bool = True
    post_norms: bool = False
    qk_norm: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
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
    logit_cap: float | None = None
    layer_input_size: int = 0
    layer_scales: bool = False
    variants: tuple[Variant, ...] = ()
    window: int | None = None
    windowed_layers: Collection[int] = ()
    moe: MoeConfig | None = None
    recurrence: Recurrence | None = None
    spare_layers: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not 0 < self.head_size <= _LARGEST_HEAD:
            raise ValueError(f"a head of {self.head_size} features is not supported")
        if self.rope and self.rope.size > self.head_size:
            raise ValueError(f"cannot rotate {self.rope.size} of {self.head_size} features")
        for number, variant in enumerate(self.variants):
            own = self.of_layer(number)
            kv_source = own if variant.kv_source is None else self.of_layer(variant.kv_source)
            if (own.kv_heads, own.head_size) != (kv_source.kv_heads, kv_source.head_size):
                raise ValueError(
                    f"layer {number} shares the keys and values of layer {variant.kv_source}, "
                    "whose heads differ from its own"
                )

    @property
    def short_context(self) -> int:
        """The longest sequence that gets LongRoPE's short factors, or 0 if no layer has any."""
        ropes = [self.rope, *(variant.rope for variant in self.variants)]
        return max(rope.short_context if rope else 0 for rope in ropes)

    def rotation(self) -> Rope:
        return self.rope.rotation() if self.rope else Rope()

    def of_layer(self, number: int) -> "ModelConfig":
        if not self.variants:
            return self
        variant = self.variants[number]
        return replace(
            self,
            inner_size=variant.inner_size,
            kv_heads=variant.kv_heads,
            head_size=variant.head_size,
            rope=variant.rope,
            keys_as_values=variant.keys_as_values,
            variants=(),
        )


def with_experts(spec: ModelConfig, experts: int, chosen: int) -> ModelConfig:
    """In every layer, each of the size of the block that they replace."""
    routing = Routing(experts=experts, chosen=chosen)
    moe = MoeConfig(routing=routing, layers=range(spec.layers), inner_size=spec.inner_size)
    return replace(spec, moe=moe)
