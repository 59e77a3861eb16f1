"""Runs a head's own definition under autograd, so that what is trained is what is served."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn import functional

from outrider.models.specs import Activation, HiddenStateCache, Matrix, Norm, Vector


class AutogradOps:
    """The few `Ops` that a self-taught head uses. Each row of a batch is a separate example.

    `embeddings` are the rows that `embed` returns. Only the input of `linear` gets the `dropout`.
    """

    embeddings: torch.Tensor
    hidden: torch.Tensor

    def __init__(self, weights: Mapping[str, torch.Tensor], dropout: float) -> None:
        self._weights, self._dropout = weights, dropout

    def embed(self, table: Matrix) -> torch.Tensor:
        return self.embeddings

    def concat(self, *parts: torch.Tensor) -> torch.Tensor:
        return torch.cat(parts, dim=1)

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        y = functional.rms_norm(x, x.shape[1:], self._weights[norm.weight.name], norm.epsilon)
        return y + self._weights[norm.bias.name] if norm.bias else y

    def activate(
        self, x: torch.Tensor, function: Activation, times: torch.Tensor, limit: None = None
    ) -> torch.Tensor:
        return getattr(functional, function)(x) * times

    def linear(
        self, x: torch.Tensor, matrix: Matrix, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self._dropout:  # On a processor, PyTorch's own dropout is several times slower.
            x = x * torch.rand_like(x).ge_(self._dropout).div_(1 - self._dropout)
        [y] = self.linears(x, matrix)
        return y if residual is None else y + residual

    def linears(self, x: torch.Tensor, *matrices: Matrix) -> Sequence[torch.Tensor]:
        return [functional.linear(x, self._weights[m.name], self._bias(m.bias)) for m in matrices]

    def store_hidden(self, x: torch.Tensor, hidden_cache: HiddenStateCache) -> None:
        self.hidden = x

    def load_hidden(self, hidden_cache: HiddenStateCache) -> torch.Tensor:
        return self.hidden

    def _bias(self, bias: Vector | None) -> torch.Tensor | None:
        return self._weights[bias.name] if bias else None
