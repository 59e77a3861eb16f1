"""A draft head with its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from outrider.models.heads.config import AnyHead
from outrider.models.heads.kinds import Kind
from outrider.models.heads.readout import Readout
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class HeadModel:
    """A loaded draft head. `usual_drafts` is the draft length that its makers use, if they say."""

    kind: Kind
    head: AnyHead
    tensors: Mapping[str, StoredTensor]
    readout: Readout
    usual_drafts: int | None = None
