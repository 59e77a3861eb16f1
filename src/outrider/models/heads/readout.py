"""Turns a row of a draft head's output into logits for the target's tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from outrider.system.arrays import ByteArray, FloatArray
from outrider.weights.quantization import decode
from outrider.weights.tensor import StoredTensor

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Codebook:
    """A table with a row for each token, kept in its stored type since a step needs few rows.

    With `groups`, an entry is the rows of one group's tokens, which then lie together in memory.
    """

    tensor: StoredTensor
    groups: Tokens | None = None

    @cached_property
    def data(self) -> ByteArray:
        rows = self.tensor.rows(0, self.tensor.shape[0])
        return rows if self.groups is None else rows[self.groups]

    def __getitem__(self, entries: Tokens | list[int] | int) -> FloatArray:
        return decode(self.data[entries], self.tensor.type)


@dataclass(frozen=True)
class Selector:
    """Scores a row's best `candidates` again, given the token before.

    DFlash2's selector weighs that token's entry by the row's features. DSpark's Markov head has no
    features. `successors` has an entry for each logit, and `predecessors` one for each token.
    """

    predecessors: Codebook
    successors: Codebook
    candidates: int

    def shortlist(self, logits: FloatArray) -> Tokens:
        """Return the columns of the best logits."""
        # A row from a GPU has no other logits left, and a partition of so many ties is very slow.
        if np.count_nonzero(present := logits != -np.inf) <= self.candidates:
            return np.flatnonzero(present)
        return logits.argpartition(-self.candidates)[-self.candidates :]

    def bonuses(self, features: FloatArray, previous: int, columns: Tokens) -> FloatArray:
        [before] = self.predecessors[[previous]]
        weights = before * features if features.size else before
        return np.asarray(np.einsum("cr,r->c", self.successors[columns], weights))


@dataclass(frozen=True)
class Clusters:
    """Clusters of tokens, one to a row of `members`. Only the `chosen` best get logits."""

    table: Codebook
    members: Tokens
    chosen: int

    def best(self, scores: FloatArray, features: FloatArray) -> tuple[Tokens, FloatArray]:
        """Return the tokens of the best clusters, and their logits."""
        clusters = scores.argpartition(-self.chosen)[-self.chosen :]
        # One cluster at a time fits the CPU's cache. BLAS's threads would compete with the kernels.
        logits = [np.einsum("tf,f->t", self.table[each], features) for each in clusters]
        return self.members[clusters].ravel(), np.concatenate(logits)


@dataclass(frozen=True, kw_only=True)
class Readout:
    vocab_size: int
    # A row begins with this many logits, or clusters' scores. The rest are features, for the
    # selector or for the clusters' table.
    logit_count: int
    tokens: Tokens | None = None  # With a reduced vocabulary, the target's token for each logit.
    multiplier: float = 1.0
    softcap: float | None = None  # It applies after the multiplier.
    selector: Selector | None = None
    clusters: Clusters | None = None

    @property
    def size(self) -> int:
        """The bytes of memory that the tables take once they are loaded."""
        return sum(book.tensor.shape[0] * book.tensor.row_bytes for book in self._codebooks)

    def load(self) -> None:
        """Read the tables now, so that they do not hold up the first draft."""
        for book in self._codebooks:
            book[[0]]

    def logits(self, row: FloatArray, previous: int) -> FloatArray:
        """Return a logit for every token: minus infinity for those that the head cannot draft."""
        logits, features, tokens = row[: self.logit_count], row[self.logit_count :], self.tokens
        if selector := self.selector:
            logits = logits[: self.vocab_size]  # the target's output head may have more padding
            best = selector.shortlist(logits)
            logits = self._shaped(logits[best]) + selector.bonuses(features, previous, best)
            tokens = best if tokens is None else tokens[best]
        elif self.clusters:
            tokens, logits = self.clusters.best(logits, features)
        else:
            logits = self._shaped(logits)
        if tokens is None:
            return logits
        spread = np.full(self.vocab_size, -np.inf, np.float32)
        spread[tokens] = logits
        return spread

    @property
    def _codebooks(self) -> list[Codebook]:
        if self.clusters:
            return [self.clusters.table]
        return [self.selector.predecessors, self.selector.successors] if self.selector else []

    def _shaped(self, logits: FloatArray) -> FloatArray:
        if self.multiplier != 1:
            logits = logits * np.float32(self.multiplier)
        return np.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
