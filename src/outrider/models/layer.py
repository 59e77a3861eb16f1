"""One layer of a decoder, in the pieces that draft heads put together in their own ways."""

from dataclasses import dataclass

from outrider.core.ops import Attention, Experts, Matrix, Norm, Ops, Rotation, Tensor, Vector
from outrider.models.spec import Mixture, Spec


@dataclass(frozen=True)
class Layer:
    spec: Spec
    rotation: Rotation
    number: int

    @property
    def attention(self) -> Attention:
        spec = self.spec
        scale = spec.attention_scale or spec.head_size**-0.5
        return Attention(
            layer=self.number,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=scale / (self.number + 1) if spec.scale_by_depth else scale,
            rotation=self.rotation,
            window=spec.window if self.number in spec.windowed_layers else None,
        )

    def name(self, module: str) -> str:
        return f"blk.{self.number}.{module}"

    def norm(self, ops: Ops[Tensor], x: Tensor, module: str) -> Tensor:
        return ops.norm(x, norm_of(self.spec, self.name(module)))

    def projections(self, inputs: int) -> tuple[Matrix, Matrix, Matrix]:
        """To the queries, keys and values."""
        spec = self.spec
        queries, keys, values = (
            matrix_of(self.name(module), heads * spec.head_size, inputs, spec.qkv_bias)
            for module, heads in (
                ("attn_q", spec.heads),
                ("attn_k", spec.kv_heads),
                ("attn_v", spec.kv_heads),
            )
        )
        return queries, keys, values

    def norm_heads(self, ops: Ops[Tensor], x: Tensor, module: str) -> Tensor:
        weight = Vector(self.name(f"{module}.weight"), self.spec.head_size)
        return ops.norm_heads(x, weight, self.spec.norm_epsilon) if self.spec.qk_norm else x

    @property
    def output(self) -> Matrix:
        spec = self.spec
        shape = spec.hidden_size, spec.heads * spec.head_size
        return matrix_of(self.name("attn_output"), *shape, spec.output_bias)

    def add_attention(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        spec = self.spec
        inputs = self.norm(ops, x, "attn_norm") if spec.norm_first else x
        queries, keys, values = ops.linears(inputs, *self.projections(spec.hidden_size))
        queries = self.norm_heads(ops, queries, "attn_q_norm")
        keys = self.norm_heads(ops, keys, "attn_k_norm")
        x = self._add_product(
            ops, x, ops.attend(queries, keys, values, self.attention), self.output
        )
        return x if spec.norm_first else self.norm(ops, x, "attn_norm")

    def add_feed_forward(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        spec, mixture = self.spec, self.spec.mixture
        inputs = self.norm(ops, x, "ffn_norm") if spec.norm_first else x
        if mixture and self.number in mixture.layers:
            x = ops.add(
                x, scaled(ops, self._mix_experts(ops, inputs, mixture), spec.residual_scale)
            )
            if mixture.shared_size:
                x = self._add_product(ops, x, *self.mlp(ops, inputs, mixture.shared_size, "_shexp"))
        else:
            x = self._add_product(ops, x, *self.mlp(ops, inputs, spec.inner_size))
        return x if spec.norm_first else self.norm(ops, x, "ffn_norm")

    def mlp(
        self, ops: Ops[Tensor], x: Tensor, size: int, suffix: str = ""
    ) -> tuple[Tensor, Matrix]:
        """Its inner activations, and the matrix that brings those back."""
        spec = self.spec
        gate, up = (
            matrix_of(self.name(f"ffn_{name}{suffix}"), size, spec.hidden_size, spec.mlp_bias)
            for name in ("gate", "up")
        )
        down = matrix_of(self.name(f"ffn_down{suffix}"), spec.hidden_size, size, spec.mlp_bias)
        if not spec.gated:
            return ops.activate(ops.linear(x, up), spec.activation), down
        gates, ups = ops.linears(x, gate, up)
        return ops.activate(gates, spec.activation, times=ups), down

    def _mix_experts(self, ops: Ops[Tensor], x: Tensor, mixture: Mixture) -> Tensor:
        hidden, inner, count = self.spec.hidden_size, mixture.inner_size, mixture.routing.experts
        router = Matrix(self.name("ffn_gate_inp.weight"), count, hidden, role="sensitive")
        experts = Experts(
            routing=mixture.routing,
            bias=Vector(self.name("exp_probs_b.bias"), count) if mixture.biased else None,
            gate=Matrix(self.name("ffn_gate_exps.weight"), inner, hidden, experts=count),
            up=Matrix(self.name("ffn_up_exps.weight"), inner, hidden, experts=count),
            down=Matrix(self.name("ffn_down_exps.weight"), hidden, inner, experts=count),
            activation=self.spec.activation,
        )
        return ops.mix_experts(x, ops.linear(x, router), experts)

    def _add_product(self, ops: Ops[Tensor], x: Tensor, inputs: Tensor, matrix: Matrix) -> Tensor:
        if self.spec.residual_scale == 1:
            return ops.linear(inputs, matrix, residual=x)
        return ops.add(x, ops.scale(ops.linear(inputs, matrix), self.spec.residual_scale))


def norm_of(spec: Spec, module: str, size: int | None = None) -> Norm:
    size, centered = size or spec.hidden_size, spec.layer_norm
    weight, bias = Vector(f"{module}.weight", size), Vector(f"{module}.bias", size)
    return Norm(weight, spec.norm_epsilon, bias if centered else None, centered)


def matrix_of(module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
    bias = Vector(f"{module}.bias", outputs) if biased else None
    return Matrix(f"{module}.weight", outputs, inputs, bias)


def scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
