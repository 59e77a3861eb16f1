"""The decoder of every family. Its weights go by GGUF's names, which are the same for all."""

from dataclasses import dataclass

from outrider.core.ops import Attention, Experts, Matrix, Norm, Ops, Rotation, Tensor, Vector
from outrider.models.spec import Mixture, Spec


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    rotation: Rotation

    @property
    def vocab_size(self) -> int:
        return self.spec.vocab_size

    @property
    def max_positions(self) -> int:
        return self.spec.max_positions

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        spec = self.spec
        shape = spec.vocab_size, spec.embedding_size or spec.hidden_size
        table = Matrix("token_embd.weight", *shape, role="head" if spec.tied else "body")
        head = table if spec.tied else Matrix("output.weight", *shape, role="head")

        x = self._embed(ops, table)
        for layer in range(spec.layers):
            x = self._attention(ops, x, layer)
            if layer == spec.layers - 1:
                x = ops.output_rows(x)  # the others have left their keys and values, and are done
            x = self._feed_forward(ops, x, layer)
        if spec.final_norm:
            x = self._norm(ops, x, "output_norm")
        if head.inputs != spec.hidden_size:
            x = ops.linear(x, _matrix("project_out", head.inputs, spec.hidden_size))
        return _scaled(ops, ops.linear(x, head), spec.logit_scale)

    def _embed(self, ops: Ops[Tensor], table: Matrix) -> Tensor:
        spec = self.spec
        x = _scaled(ops, ops.embed(table), spec.embedding_scale)
        if table.inputs != spec.hidden_size:
            x = ops.linear(x, _matrix("project_in", spec.hidden_size, table.inputs))
        if spec.first_position is None:
            return x
        shape = spec.first_position + spec.max_positions, spec.hidden_size
        positions = Matrix("position_embd.weight", *shape, role="sensitive")
        return ops.add(x, ops.embed_positions(positions, spec.first_position))

    def _attention(self, ops: Ops[Tensor], x: Tensor, layer: int) -> Tensor:
        spec, block = self.spec, f"blk.{layer}"
        hidden, size, norm = spec.hidden_size, spec.head_size, f"{block}.attn_norm"
        queries, keys, values = ops.linears(
            self._norm(ops, x, norm) if spec.norm_first else x,
            _matrix(f"{block}.attn_q", spec.heads * size, hidden, spec.qkv_bias),
            _matrix(f"{block}.attn_k", spec.kv_heads * size, hidden, spec.qkv_bias),
            _matrix(f"{block}.attn_v", spec.kv_heads * size, hidden, spec.qkv_bias),
        )
        if spec.qk_norm:
            queries, keys = (
                ops.norm_heads(each, Vector(f"{block}.{name}.weight", size), spec.norm_epsilon)
                for each, name in ((queries, "attn_q_norm"), (keys, "attn_k_norm"))
            )
        scale = spec.attention_scale or size**-0.5
        state = Attention(
            layer=layer,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=size,
            scale=scale / (layer + 1) if spec.scale_by_depth else scale,
            rotation=self.rotation,
            window=spec.window if layer in spec.windowed_layers else None,
        )
        output = _matrix(f"{block}.attn_output", hidden, spec.heads * size, spec.output_bias)
        x = self._add_product(ops, x, ops.attend(queries, keys, values, state), output)
        return x if spec.norm_first else self._norm(ops, x, norm)

    def _feed_forward(self, ops: Ops[Tensor], x: Tensor, layer: int) -> Tensor:
        spec, block = self.spec, f"blk.{layer}"
        norm, mixture = f"{block}.ffn_norm", spec.mixture
        inputs = self._norm(ops, x, norm) if spec.norm_first else x
        if mixture and layer in mixture.layers:
            mixed = self._mix_experts(ops, inputs, block, mixture)
            x = ops.add(x, _scaled(ops, mixed, spec.residual_scale))
            if mixture.shared_size:
                x = self._add_mlp(ops, x, inputs, f"{block}.ffn_{{}}_shexp", mixture.shared_size)
        else:
            x = self._add_mlp(ops, x, inputs, f"{block}.ffn_{{}}", spec.inner_size)
        return x if spec.norm_first else self._norm(ops, x, norm)

    def _add_mlp(
        self, ops: Ops[Tensor], x: Tensor, inputs: Tensor, modules: str, size: int
    ) -> Tensor:
        """`modules` has a place for "gate", "up" or "down"."""
        spec = self.spec
        gate, up = (
            _matrix(modules.format(name), size, spec.hidden_size, spec.mlp_bias)
            for name in ("gate", "up")
        )
        if spec.gated:
            gates, ups = ops.linears(inputs, gate, up)
            inner = ops.activate(gates, spec.activation, times=ups)
        else:
            inner = ops.activate(ops.linear(inputs, up), spec.activation)
        down = _matrix(modules.format("down"), spec.hidden_size, size, spec.mlp_bias)
        return self._add_product(ops, x, inner, down)

    def _mix_experts(self, ops: Ops[Tensor], x: Tensor, block: str, mixture: Mixture) -> Tensor:
        hidden, inner, count = self.spec.hidden_size, mixture.inner_size, mixture.routing.experts
        router = Matrix(f"{block}.ffn_gate_inp.weight", count, hidden, role="sensitive")
        experts = Experts(
            routing=mixture.routing,
            bias=Vector(f"{block}.exp_probs_b.bias", count) if mixture.biased else None,
            gate=Matrix(f"{block}.ffn_gate_exps.weight", inner, hidden, experts=count),
            up=Matrix(f"{block}.ffn_up_exps.weight", inner, hidden, experts=count),
            down=Matrix(f"{block}.ffn_down_exps.weight", hidden, inner, experts=count),
            activation=self.spec.activation,
        )
        return ops.mix_experts(x, ops.linear(x, router), experts)

    def _add_product(self, ops: Ops[Tensor], x: Tensor, inputs: Tensor, matrix: Matrix) -> Tensor:
        if self.spec.residual_scale == 1:
            return ops.linear(inputs, matrix, residual=x)
        return ops.add(x, ops.scale(ops.linear(inputs, matrix), self.spec.residual_scale))

    def _norm(self, ops: Ops[Tensor], x: Tensor, module: str) -> Tensor:
        size, centered = self.spec.hidden_size, self.spec.layer_norm
        weight, bias = Vector(f"{module}.weight", size), Vector(f"{module}.bias", size)
        return ops.norm(
            x, Norm(weight, self.spec.norm_epsilon, bias if centered else None, centered)
        )


def _scaled(ops: Ops[Tensor], x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else ops.scale(x, factor)


def _matrix(module: str, outputs: int, inputs: int, biased: bool = False) -> Matrix:
    bias = Vector(f"{module}.bias", outputs) if biased else None
    return Matrix(f"{module}.weight", outputs, inputs, bias)
