"""Kimi's delta attention (KDA): a gated delta rule whose state decays in each key channel apart."""

from dataclasses import dataclass

from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import DeltaRule


@dataclass(frozen=True, kw_only=True)
class KimiDeltaAttention:
    """Projections, a norm and a gate around `DeltaRule`. The decay and the gate are of low rank."""

    heads: int
    head_size: int
    conv_length: int
    lower_bound: float
    fused: bool = True  # If false, the queries, keys and values have a matrix each, of any type.

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        hidden, size, inner = layer.hidden_size, self.head_size, self.heads * self.head_size
        modules = ["ssm_qkv"] if self.fused else ["attn_q", "attn_k", "attn_v"]
        *parts, writing, forgetting, gate = ops.linears(
            x,
            *(layer.matrix(module, 3 * inner // len(modules), hidden) for module in modules),
            layer.matrix("ssm_beta", self.heads, hidden),
            layer.sensitive_matrix("ssm_f_a", size, hidden),
            layer.sensitive_matrix("ssm_g_a", size, hidden),
        )
        forgetting = ops.linear(forgetting, layer.matrix("ssm_f_b", inner, size))
        gate = ops.linear(gate, layer.matrix("ssm_g_b", inner, size))
        rule = DeltaRule(
            layer=layer.number,
            key_heads=self.heads,
            value_heads=self.heads,
            key_size=size,
            value_size=size,
            length=self.conv_length,
            convolution=layer.vector("ssm_conv1d.weight", 3 * inner * self.conv_length),
            decay=layer.vector("ssm_a.weight", self.heads),
            forgetting_bias=layer.vector("ssm_dt.bias", inner),
            lower_bound=self.lower_bound,
        )
        qkv = parts[0] if self.fused else ops.concat(*parts)
        x = ops.gated_delta_rule(qkv, forgetting, writing, rule)
        x = ops.norm_heads(x, layer.vector("ssm_norm.weight", size), layer.norm.epsilon)
        x = ops.activate(gate, "sigmoid", times=x)
        return layer.add_linear(ops, x, layer.matrix("attn_output", hidden, inner), residual)
