"""Gated DeltaNet: the linear attention of Qwen3.5, with a recurrent state and no KV cache."""

from dataclasses import dataclass

from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Activation, DeltaRule


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet:
    """Projections, a norm and a gate around the recurrence that `DeltaRule` defines."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_length: int
    tiled: bool = False
    gate: Activation = "silu"

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        hidden, heads = layer.hidden_size, self.value_heads
        inner = heads * self.value_size
        qkv, gate, forgetting, writing = ops.linears(
            x,
            layer.matrix("ssm_qkv", self.channels, hidden),
            layer.matrix("ssm_gate", inner, hidden),
            layer.matrix("ssm_alpha", heads, hidden),
            layer.matrix("ssm_beta", heads, hidden),
        )
        rule = DeltaRule(
            layer=layer.number,
            key_heads=self.key_heads,
            value_heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
            length=self.conv_length,
            convolution=layer.vector("ssm_conv1d.weight", self.channels * self.conv_length),
            decay=layer.vector("ssm_a.weight", heads),
            forgetting_bias=layer.vector("ssm_dt.bias", heads),
            tiled=self.tiled,
        )
        x = ops.gated_delta_rule(qkv, forgetting, writing, rule)
        x = ops.norm_heads(x, layer.vector("ssm_norm.weight", self.value_size), layer.norm.epsilon)
        x = ops.activate(gate, self.gate, times=x)
        return layer.add_linear(ops, x, layer.matrix("ssm_out", hidden, inner), residual)
