"""One layer of a decoder, in the pieces that draft heads put together in their own ways."""

from dataclasses import dataclass, replace

from outrider.models.config import ModelConfig, MoeConfig, Recurrence
from outrider.models.ops import (
    Attention,
    DeltaRule,
    Experts,
    Matrix,
    Norm,
    Ops,
    Rope,
    SharedKvAttention,
    Tensor,
    Vector,
)


@dataclass(frozen=True)
class Layer:
    """With a `shared_kv`, it has no keys and values of its own."""

    spec: ModelConfig
    rotation: Rope
    number: int
    shared_kv: SharedKvAttention | None = None

    def sharing(self, kv_source: Attention, anchored: bool = False) -> "Layer":
        return replace(self, shared_kv=self.attention.over(kv_source, anchored))

    @property
    def attention(self) -> Attention:
        spec = self.spec
        scale = spec.attention_scale or spec.head_size**-0.5
        window = spec.window if self.number in spec.windowed_layers else None
        return Attention(
            layer=self.number,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            scale=scale / (self.number + 1) if spec.scale_by_depth else scale,
            rotation=self.rotation,
            window=window,
            windowed=0 < (window or 0) < spec.max_positions,
            sinks=Vector(self.name("attn_sinks.weight"), spec.heads) if spec.sinks else None,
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
        if spec.recurrence and self.number in spec.recurrence.layers:
            x = self._add_product(ops, x, *self._gated_delta_rule(ops, inputs, spec.recurrence))
        elif spec.post_norms:
            result = ops.linear(self._attend(ops, inputs), self.output)
            x = ops.add(x, self.norm(ops, result, "post_attention_norm"))
        else:
            x = self._add_product(ops, x, self._attend(ops, inputs), self.output)
        return x if spec.norm_first else self.norm(ops, x, "attn_norm")

    def gates(self, inputs: int) -> tuple[Matrix, ...]:
        """The projection to attention's gate, if it has one."""
        gate = matrix_of(self.name("attn_gate"), self.spec.heads * self.spec.head_size, inputs)
        return (gate,) if self.spec.attention_gate else ()

    def add_feed_forward(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        spec, moe = self.spec, self.spec.moe
        inputs = self.norm(ops, x, "ffn_norm") if spec.norm_first else x
        if spec.post_norms:
            result = ops.linear(*self.mlp(ops, inputs, spec.inner_size))
            if moe and moe.beside and self.number in moe.layers:
                result = self._add_experts_beside(ops, result, x, moe)
            x = ops.add(x, self.norm(ops, result, "post_ffw_norm"))
        elif moe and self.number in moe.layers:
            mixed = self._mix_experts(ops, inputs, self._route(ops, inputs, moe), moe)
            x = ops.add(x, scaled(ops, mixed, spec.residual_scale))
            if moe.shared_size:
                x = self._add_shared_expert(ops, x, inputs, moe)
        else:
            x = self._add_product(ops, x, *self.mlp(ops, inputs, spec.inner_size))
        return x if spec.norm_first else self.norm(ops, x, "ffn_norm")

    def finish(self, ops: Ops[Tensor], x: Tensor, own_input: Tensor | None = None) -> Tensor:
        """What follows the feed-forward block. `own_input` is its embedding of the token."""
        spec, hidden = self.spec, self.spec.hidden_size
        if size := spec.layer_input_size:
            gate = ops.linear(x, matrix_of(self.name("inp_gate"), size, hidden))
            inner = ops.activate(gate, spec.activation, times=own_input)
            result = ops.linear(inner, matrix_of(self.name("proj"), hidden, size))
            x = ops.add(x, self.norm(ops, result, "post_norm"))
        scale = Vector(self.name("layer_output_scale.weight"), hidden)
        return ops.multiply(x, scale) if spec.layer_scales else x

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

    def _attend(self, ops: Ops[Tensor], x: Tensor) -> Tensor:
        spec, width = self.spec, self.spec.hidden_size
        to_queries, to_keys, to_values = self.projections(width)
        if self.shared_kv:
            queries = self.norm_heads(ops, ops.linear(x, to_queries), "attn_q_norm")
            return ops.attend_shared(queries, self.shared_kv)
        if spec.keys_as_values:
            queries, keys, *gates = ops.linears(x, to_queries, to_keys, *self.gates(width))
            values = keys
        else:
            matrices = to_queries, to_keys, to_values, *self.gates(width)
            queries, keys, values, *gates = ops.linears(x, *matrices)
        queries = self.norm_heads(ops, queries, "attn_q_norm")
        keys = self.norm_heads(ops, keys, "attn_k_norm")
        if spec.value_norm:
            values = self.norm_heads(ops, values, "attn_v_norm")
        mixed = ops.attend(queries, keys, values, self.attention)
        return ops.activate(gates[0], "sigmoid", times=mixed) if gates else mixed

    def _gated_delta_rule(
        self, ops: Ops[Tensor], x: Tensor, shape: Recurrence
    ) -> tuple[Tensor, Matrix]:
        """Its gated result, and the matrix that brings that back."""
        hidden, heads = self.spec.hidden_size, shape.value_heads
        inner, channels = heads * shape.value_size, shape.channels
        rule = DeltaRule(
            layer=self.number,
            key_heads=shape.key_heads,
            value_heads=heads,
            key_size=shape.key_size,
            value_size=shape.value_size,
            length=shape.length,
            convolution=Vector(self.name("ssm_conv1d.weight"), channels * shape.length),
            decay=Vector(self.name("ssm_a.weight"), heads),
            forgetting_bias=Vector(self.name("ssm_dt.bias"), heads),
            tiled=shape.tiled,
        )
        widths = {"ssm_qkv": channels, "ssm_gate": inner, "ssm_alpha": heads, "ssm_beta": heads}
        matrices = (matrix_of(self.name(name), width, hidden) for name, width in widths.items())
        mixed, gate, forgetting, writing = ops.linears(x, *matrices)
        gain = Vector(self.name("ssm_norm.weight"), shape.value_size)
        results = ops.gated_delta_rule(mixed, forgetting, writing, rule)
        normed = ops.norm_heads(results, gain, self.spec.norm_epsilon)
        return ops.activate(gate, "silu", normed), matrix_of(self.name("ssm_out"), hidden, inner)

    def _add_experts_beside(
        self, ops: Ops[Tensor], dense: Tensor, x: Tensor, moe: MoeConfig
    ) -> Tensor:
        logits = self._route(ops, self.norm(ops, x, "ffn_gate_inp_norm"), moe)
        logits = ops.scale(logits, self.spec.hidden_size**-0.5)
        mixed = self._mix_experts(ops, self.norm(ops, x, "pre_ffw_norm_2"), logits, moe)
        return ops.add(
            self.norm(ops, dense, "post_ffw_norm_1"), self.norm(ops, mixed, "post_ffw_norm_2")
        )

    def _route(self, ops: Ops[Tensor], x: Tensor, moe: MoeConfig) -> Tensor:
        shape = moe.routing.experts, self.spec.hidden_size
        router = matrix_of(self.name("ffn_gate_inp"), *shape, moe.linear_biases)
        return ops.linear(x, replace(router, role="sensitive"))

    def _mix_experts(self, ops: Ops[Tensor], x: Tensor, logits: Tensor, moe: MoeConfig) -> Tensor:
        hidden, inner, count = self.spec.hidden_size, moe.inner_size, moe.routing.experts

        def stack(module: str, outputs: int, inputs: int) -> Matrix:
            bias = Vector(self.name(f"{module}.bias"), count * outputs)
            plain = Matrix(self.name(f"{module}.weight"), outputs, inputs, experts=count)
            return replace(plain, bias=bias) if moe.linear_biases else plain

        experts = Experts(
            routing=moe.routing,
            bias=Vector(self.name("exp_probs_b.bias"), count) if moe.biased else None,
            gate=stack("ffn_gate_exps", inner, hidden),
            up=stack("ffn_up_exps", inner, hidden),
            down=stack("ffn_down_exps", hidden, inner),
            activation=self.spec.activation,
            scales=Vector(self.name("exp_scales.weight"), count) if moe.beside else None,
        )
        return ops.moe(x, logits, experts)

    def _add_shared_expert(
        self, ops: Ops[Tensor], x: Tensor, inputs: Tensor, moe: MoeConfig
    ) -> Tensor:
        inner, down = self.mlp(ops, inputs, moe.shared_size, "_shexp")
        if not moe.shared_gate:
            return self._add_product(ops, x, inner, down)
        gate = Matrix(self.name("ffn_gate_inp_shexp.weight"), 1, down.outputs, role="sensitive")
        return ops.add(
            x, ops.activate(ops.linear(inputs, gate), "sigmoid", ops.linear(inner, down))
        )

    def _add_product(self, ops: Ops[Tensor], x: Tensor, inputs: Tensor, matrix: Matrix) -> Tensor:
        if self.spec.residual_scale == 1:
            return ops.linear(inputs, matrix, residual=x)
        return ops.add(x, ops.scale(ops.linear(inputs, matrix), self.spec.residual_scale))


def norm_of(spec: ModelConfig, module: str, size: int | None = None) -> Norm:
    size, centered = size or spec.hidden_size, spec.layer_norm
    weight, bias = Vector(f"{module}.weight", size), Vector(f"{module}.bias", size)
    return Norm(weight, spec.norm_epsilon, bias if centered else None, centered)


def matrix_of(module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
    bias = Vector(f"{module}.bias", outputs) if biased else None
    return Matrix(f"{module}.weight", outputs, inputs, bias)


def scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)
