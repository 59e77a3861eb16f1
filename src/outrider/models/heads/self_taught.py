"""The head that `outrider train` makes: a small recurrent network with no KV cache.

A position keeps one vector in the hidden-state cache. It comes from the target's states wherever
the target has run, and further on from the head itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from outrider.api.errors import ModelError
from outrider.models.decoder import Decoder
from outrider.models.families.base import Count, Size
from outrider.models.layer import matrix_of
from outrider.models.ops import Ops, Tensor
from outrider.models.registry import naming_faults_in_config
from outrider.models.specs import HiddenStateCache, Matrix, Norm, Vector

MODEL_TYPE, FORMAT_VERSION = "outrider_head", 1
_MATURE_TOKENS = 50_000
_EPSILON = 1e-6


class TrainedFor(BaseModel):
    """The model that taught a head. `loading/head_store.py` explains the two digests."""

    name: str
    hidden_size: Size
    num_hidden_layers: Count
    vocab_size: Size
    norm_digest: str
    content_digest: str


class SelfTaughtConfig(BaseModel):
    """A head's config.json. `first_guess_accuracy` was measured on held-out text."""

    model_type: str = MODEL_TYPE
    format_version: int = FORMAT_VERSION
    target: TrainedFor
    aux_layers: Annotated[list[Annotated[int, Field(ge=-1)]], Field(min_length=1, max_length=64)]
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    draft_vocab_size: Size
    trained_tokens: int = 0
    first_guess_accuracy: float = 0.0

    @property
    def is_mature(self) -> bool:
        """Say whether it has learned enough to be built on, and to rival other drafters."""
        return self.trained_tokens >= _MATURE_TOKENS

    @classmethod
    def read(cls, name: str, config: Mapping[str, Any]) -> "SelfTaughtConfig":
        if (version := config.get("format_version")) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            advice = "upgrade Outrider" if is_newer else "its config.json is damaged"
            raise ModelError(
                f"{name} is a head of format version {version!r}, and this release reads "
                f"version {FORMAT_VERSION}; {advice}"
            )
        with naming_faults_in_config(name):
            return cls.model_validate(config)

    def head(self, target: Decoder) -> "SelfTaughtHead":
        output = matrix_of("head_output", self.draft_vocab_size, self.hidden_size, biased=True)
        return SelfTaughtHead(
            aux_layers=tuple(self.aux_layers),
            target_width=target.config.hidden_size,
            hidden_size=self.hidden_size,
            inner_size=self.intermediate_size,
            layers=range(self.num_hidden_layers),
            embedding=target.embedding,
            output=output,
            max_positions=target.max_positions,
        )


@dataclass(frozen=True, kw_only=True)
class SelfTaughtHead:
    aux_layers: tuple[int, ...]
    target_width: int
    hidden_size: int
    inner_size: int
    layers: range
    embedding: Matrix
    output: Matrix
    max_positions: int

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs

    @property
    def borrowed(self) -> Sequence[Matrix]:
        return (self.embedding,)

    @property
    def input_norms(self) -> list[Norm]:
        """Return the norms of each auxiliary layer's state, and last of the token's embedding.

        They standardize each feature, since a few large ones would swamp the quantized matrices.
        """
        sizes = {f"blk.{n}.fc_norm": self.target_width for n in range(len(self.aux_layers))}
        sizes["token_norm"] = self.embedding.inputs
        return [
            Norm(Vector(f"{name}.weight", size), _EPSILON, Vector(f"{name}.bias", size))
            for name, size in sizes.items()
        ]

    def draft_extend(self, ops: Ops[Tensor], states: Sequence[Tensor]) -> None:
        fusion = matrix_of("fc", self.hidden_size, len(states) * self.target_width, biased=True)
        fused = ops.linear(ops.concat(*map(ops.norm, states, self.input_norms)), fusion)
        ops.store_hidden(fused, self._hidden_cache)

    def forward(self, ops: Ops[Tensor]) -> Tensor:
        """Draft one token for each segment, which must be of one row."""
        return ops.linear(ops.output_rows(self.features(ops)), self.output)

    def features(self, ops: Ops[Tensor]) -> Tensor:
        """Return the input of the output matrix, and store the state for the next draft token."""
        width, inner = self.hidden_size, self.inner_size
        norm = Norm(Vector("norm.weight", width), _EPSILON)
        token = ops.norm(ops.embed(self.embedding), self.input_norms[-1])
        entry = matrix_of("token_proj", width, self.embedding.inputs)
        x = ops.linear(token, entry, residual=ops.load_hidden(self._hidden_cache))
        for layer in self.layers:
            gate, up = (
                matrix_of(f"blk.{layer}.ffn_{n}", inner, width, True) for n in ("gate", "up")
            )
            gates, ups = ops.linears(ops.norm(x, norm), gate, up)
            down = matrix_of(f"blk.{layer}.ffn_down", width, inner)
            x = ops.linear(ops.activate(gates, "silu", times=ups), down, residual=x)
        ends = (
            matrix_of(name, width, width, biased=True) for name in ("state_proj", "output_proj")
        )
        state, features = ops.linears(ops.norm(x, norm), *ends)
        ops.store_hidden(state, self._hidden_cache)
        return features

    @property
    def _hidden_cache(self) -> HiddenStateCache:
        return HiddenStateCache("hidden state", self.hidden_size)
