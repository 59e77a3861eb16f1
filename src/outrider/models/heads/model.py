"""A head, as its checkpoint describes it."""

from collections.abc import Mapping
from dataclasses import dataclass

from outrider.models.heads.config import AnyHead
from outrider.models.heads.kinds import Kind
from outrider.models.heads.readout import Readout
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class HeadModel:
    """`usual_drafts` is how many tokens its makers draft in a step, if they say."""

    kind: Kind
    head: AnyHead
    tensors: Mapping[str, StoredTensor]
    readout: Readout
    usual_drafts: int | None = None
