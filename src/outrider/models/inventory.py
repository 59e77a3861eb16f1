"""Finds an architecture's weights and state by running it, so that nothing is declared twice."""

from collections.abc import Sequence
from typing import Any

from outrider.models.ops import Architecture, DraftHead
from outrider.models.specs import (
    AttentionSpec,
    Convolution,
    DeltaRule,
    Experts,
    HiddenStateCache,
    HyperConnection,
    Indexer,
    LatentAttention,
    Matrix,
    NgramHashes,
    Norm,
    Rope,
    SharedKvAttention,
    State,
    Vector,
)

# Matrices that share their input, which a back end may fuse into one matmul.
Group = tuple[Matrix, ...]


class Inventory:
    """An `Ops` that computes nothing, and lists the weights and state in their order of use."""

    def __init__(self, architecture: Architecture) -> None:
        self.tables: list[Matrix] = []
        self.groups: list[Group] = []
        self.vectors: list[Vector] = []
        self.state: dict[State, None] = {}
        self.moe_layers: list[Experts] = []
        self.ropes: set[Rope] = set()
        architecture.forward(self)

    @classmethod
    def of_head(cls, head: DraftHead) -> "Inventory":
        """List what a draft head uses, apart from the matrices that it borrows from its target."""
        inventory = cls(head)
        head.draft_extend(inventory, [None] * len(head.aux_layers))
        inventory.tables = [table for table in inventory.tables if table not in head.borrowed]
        inventory.groups = [group for group in inventory.groups if group[0] not in head.borrowed]
        return inventory

    @property
    def kv_caches(self) -> list[AttentionSpec]:
        return [state for state in self.state if isinstance(state, AttentionSpec)]

    @property
    def all_groups(self) -> list[Group]:
        """The matmuls' groups and then the embedding tables, as groups of one, without repeats."""
        return list(dict.fromkeys([*self.groups, *((table,) for table in self.tables)]))

    def weights(self) -> dict[str, Matrix | Vector]:
        """Return every weight that the checkpoint must hold, by name."""
        matrices = self.tables + [matrix for group in self.groups for matrix in group]
        weights: list[Matrix | Vector] = [*matrices, *self.vectors]
        return {weight.name: weight for weight in weights}

    def embed(self, table: Matrix) -> None:
        self.tables.append(table)

    def embed_positions(self, table: Matrix, first: int) -> None:
        self.tables.append(table)

    def embed_ngrams(self, table: Matrix, hashes: NgramHashes) -> None:
        self.tables.append(table)
        self.state[hashes] = None

    def multiply(self, x: None, weight: Vector) -> None:
        self.vectors.append(weight)

    def split(self, x: None, count: int) -> Sequence[None]:
        return [None] * count

    def convolve(self, x: None, deltas: None, convolution: Convolution) -> None:
        self.vectors.append(convolution.base)

    def norm(self, x: None, norm: Norm) -> None:
        self.vectors += filter(None, (norm.weight, norm.bias))

    def norm_heads(self, x: None, weight: Vector, epsilon: float) -> None:
        self.vectors.append(weight)

    def rotate(self, x: None, rope: Rope, head_size: int, shift: int = 0) -> None:
        self.ropes.add(rope)

    def linear(self, x: None, matrix: Matrix, residual: None = None) -> None:
        self.linears(x, matrix)

    def linears(self, x: None, *matrices: Matrix) -> Sequence[None]:
        self.groups.append(matrices)
        self.vectors += [matrix.bias for matrix in matrices if matrix.bias]
        return [None] * len(matrices)

    def linear_heads(self, x: None, matrix: Matrix) -> None:
        self.linears(x, matrix)

    def stream_coefficients(self, logits: None, connection: HyperConnection) -> None:
        self.vectors += connection.base, connection.scales

    def attend(self, queries: None, keys: None, values: None, layer: AttentionSpec) -> None:
        self.store(keys, values, layer)
        self.vectors += filter(None, [layer.sinks])

    def store(self, keys: None, values: None, layer: AttentionSpec) -> None:
        self.state[layer] = None
        self.ropes.add(layer.rope)

    def attend_shared(self, queries: None, shared_kv: SharedKvAttention) -> None:
        self.ropes.add(shared_kv.rope)

    def select_positions(
        self, queries: None, head_weights: None, keys: None, gates: None, indexer: Indexer
    ) -> None:
        self.store_index_keys(keys, gates, indexer)

    def store_index_keys(self, keys: None, gates: None, indexer: Indexer) -> None:
        self.state[indexer] = None
        self.vectors += filter(None, [indexer.gate_bias])

    def attend_latent(
        self,
        queries: None,
        latents: None,
        selection: None,
        layer: LatentAttention,
        key_queries: None = None,
        keys: None = None,
    ) -> None:
        self.store_latents(latents, keys, layer)

    def store_latents(self, latents: None, keys: None, layer: LatentAttention) -> None:
        self.state[layer] = None

    def gated_delta_rule(self, x: None, forgetting: None, writing: None, rule: DeltaRule) -> None:
        self.state[rule] = None
        self.vectors += rule.convolution, rule.decay, rule.forgetting_bias

    def store_hidden(self, x: None, hidden_cache: HiddenStateCache) -> None:
        self.state[hidden_cache] = None

    def moe(self, x: None, router_logits: None, experts: Experts) -> None:
        self.moe_layers.append(experts)
        self.groups += (experts.gate, experts.up), (experts.down,)
        self.vectors += filter(None, [experts.bias, experts.scales])
        self.vectors += filter(None, (experts.gate.bias, experts.up.bias, experts.down.bias))

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        """Stand in for an op that brings no weights and no state."""

    add = scale = concat = activate = load_hidden = output_rows = _ignore
    read_streams = write_streams = _ignore
