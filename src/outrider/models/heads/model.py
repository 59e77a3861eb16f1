"""A draft head with its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from outrider.models.heads.config import AnyHead
from outrider.models.heads.copying import CopyMechanism
from outrider.models.heads.kinds import HeadKind
from outrider.models.heads.readout import Readout
from outrider.weights.tensor import StoredTensor


@dataclass(frozen=True)
class HeadModel:
    """A loaded draft head. `default_draft_tokens` is the draft length that its makers use."""

    kind: HeadKind
    head: AnyHead
    tensors: Mapping[str, StoredTensor]
    readout: Readout
    default_draft_tokens: int | None = None
    copying: CopyMechanism | None = None
