"""The mixture of experts (MoE)."""

from dataclasses import dataclass, replace

from outrider.models.ffn.dense import Mlp
from outrider.models.layer import Layer
from outrider.models.ops import Ops, Tensor
from outrider.models.specs import Activation, Experts, Matrix, Routing


@dataclass(frozen=True, kw_only=True)
class Moe:
    """Gated MLPs of `inner_size`, of which a router chooses a few for each token."""

    routing: Routing
    inner_size: int
    activation: Activation
    limit: float | None = None  # As in `Mlp`.
    routing_bias: bool = False  # A bias sways the choice of experts, but not their weights.
    linear_biases: bool = False  # The router's matrix and the experts' have biases.
    expert_scales: bool = False
    shared_size: int = 0  # The inner size of a shared expert, which every token goes through.
    shared_gate: bool = False  # The sigmoid of a projection multiplies that expert's result.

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

    def forward(
        self, ops: Ops[Tensor], layer: Layer, x: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        routed = ops.moe(x, ops.linear(x, self.router(layer)), self.experts(layer))
        result = layer.add(ops, routed, residual)
        if not self.shared_size:
            return result
        shared = Mlp(
            inner_size=self.shared_size,
            activation=self.activation,
            limit=self.limit,
            suffix="_shexp",
        )
        if not self.shared_gate:
            return shared.forward(ops, layer, x, result)
        inner = shared.activations(ops, layer, x)
        gate = ops.linear(x, layer.sensitive_matrix("ffn_gate_inp_shexp", 1, layer.hidden_size))
        gated = ops.activate(gate, "sigmoid", times=ops.linear(inner, shared.down(layer)))
        return layer.add(ops, gated, result)

    def router(self, layer: Layer) -> Matrix:
        shape = self.routing.experts, layer.hidden_size
        return replace(layer.matrix("ffn_gate_inp", *shape, self.linear_biases), role="sensitive")

    def experts(self, layer: Layer) -> Experts:
        hidden, inner, count = layer.hidden_size, self.inner_size, self.routing.experts

        def stack(module: str, outputs: int, inputs: int) -> Matrix:
            bias = layer.vector(f"{module}.bias", count * outputs) if self.linear_biases else None
            return replace(layer.matrix(module, outputs, inputs), bias=bias, experts=count)

        return Experts(
            routing=self.routing,
            bias=layer.vector("exp_probs_b.bias", count) if self.routing_bias else None,
            gate=stack("ffn_gate_exps", inner, hidden),
            up=stack("ffn_up_exps", inner, hidden),
            down=stack("ffn_down_exps", hidden, inner),
            activation=self.activation,
            scales=layer.vector("exp_scales.weight", count) if self.expert_scales else None,
            limit=self.limit,
        )
