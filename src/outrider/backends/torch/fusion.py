"""Joins ops that one kernel can do together, since a small kernel's time is mostly its launch.

An op that may be joined to the next gives a `Deferred`, which any other reader computes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor

from outrider.backends.torch.kernels import HeadNorms, with_limit
from outrider.backends.torch.ops import TorchOps
from outrider.models.ops import Ops
from outrider.models.specs import Activation, AttentionSpec, Matrix, Vector


@dataclass(frozen=True)
class Deferred:
    compute: Callable[[], Tensor]
    x: Tensor


@dataclass(frozen=True)
class _NormedHeads(Deferred):
    gains: Tensor
    epsilon: float


@dataclass(frozen=True)
class _OneOfPair(Deferred):
    """The result of one of two `matrices`, which may be an MLP's gate and up."""

    matrices: tuple[Matrix, ...]
    index: int


def computed(x: Any) -> Any:
    return x.compute() if isinstance(x, Deferred) else x


def _computing_operands(op: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(op)
    def plain(*arguments: Any, **named: Any) -> Any:
        return op(*map(computed, arguments), **{key: computed(x) for key, x in named.items()})

    return plain


_PlainOps = type(
    "_PlainOps",
    (TorchOps,),
    {name: _computing_operands(getattr(TorchOps, name)) for name in vars(Ops) if name[0] != "_"},
)


class FusingOps(_PlainOps):  # type: ignore[misc, valid-type]
    def linears(self, x: Any, *matrices: Matrix) -> Sequence[Any]:
        x, [weight, *others] = computed(x), self.weights.groups[matrices]
        if others or [each.outputs for each in matrices] != [weight.fused.outputs // 2] * 2:
            return super().linears(x, *matrices)
        both = cache(partial(super().linears, x, *matrices))
        return [
            _OneOfPair(lambda: both()[0], x, matrices, 0),
            _OneOfPair(lambda: both()[1], x, matrices, 1),
        ]

    def activate(
        self, x: Any, function: Activation, times: Any = None, limit: float | None = None
    ) -> Tensor:
        match x, times:
            case _OneOfPair(index=0), _OneOfPair(index=1) if (
                x.x is times.x and x.matrices == times.matrices
            ):
                return self.gated(x.x, x.matrices, with_limit(function, limit))
        return super().activate(x, function, times, limit)

    def norm_heads(self, x: Any, weight: Vector, epsilon: float) -> Deferred:
        x, gains = computed(x), self.weights.vectors[weight]
        return _NormedHeads(
            cache(partial(super().norm_heads, x, weight, epsilon)), x, gains, epsilon
        )

    def attend(self, queries: Any, keys: Any, values: Any, layer: AttentionSpec) -> Tensor:
        match queries, keys:
            case _NormedHeads(), _NormedHeads() if queries.epsilon == keys.epsilon and (
                len(queries.gains) == len(keys.gains) == layer.head_size
            ):
                norms = HeadNorms(queries.gains, keys.gains, keys.epsilon)
                return super().attend(queries.x, keys.x, values, layer, norms)
        return super().attend(queries, keys, values, layer)
