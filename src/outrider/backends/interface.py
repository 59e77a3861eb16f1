"""What loading a model asks of a back end. Once it is loaded, `ModelRunner` is enough."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

import xxhash

from outrider.backends.model_runner import Capacity, ForwardPass, ModelRunner
from outrider.backends.state_kinds import StateBytes
from outrider.backends.weight_tally import WeightTally
from outrider.models.inventory import Inventory
from outrider.models.ops import Architecture, DraftHead
from outrider.system.turns import Turns
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.quantization import Use
from outrider.weights.tensor import StoredTensor


class StepRows(NamedTuple):
    """The most tokens in a step, and the most of prefill in a step that also decodes."""

    most: int = 256
    beside_decoding: int = 64

    def resized(self, most: int | None) -> "StepRows":
        """Apply a user's limit, which never makes streams pause for longer."""
        return StepRows(most, min(self.beside_decoding, most)) if most else self


@dataclass(frozen=True, kw_only=True)
class ModelPlan:
    """How a model would run, and the memory that it would take.

    Attributes:
        reach: How far back a token reads the window pages, if the model has any.
        runs_on: The instruction set or the device.
        arithmetic: Names all else that decides the logits, apart from the model and the release.
    """

    architecture: Architecture
    checkpoint: Checkpoint
    weights: WeightTally
    state_bytes: StateBytes
    reach: int | None
    runs_on: str
    arithmetic: str

    def fingerprint(self) -> str:
        model = f"{self.checkpoint.content_digest} {self.architecture!r}"
        return f"{self.arithmetic}-{xxhash.xxh32_hexdigest(ascii(model).encode())}"


class RunnerWithHead(ModelRunner, Protocol):
    @property
    def head(self) -> ForwardPass | None:
        """Return the draft head's forward pass, if the model was loaded with one."""

    @property
    def matrices_digest(self) -> str:
        """Return a hash of the model's own matrices, taken as they were loaded."""


class Backend(Protocol):
    """A started back end, which a target and its drafters share, and so may several targets."""

    turns: Turns  # Hold the turn while running or timing a pass.

    @property
    def summary(self) -> str:
        """Return the line that describes the back end at start-up."""

    @property
    def setup(self) -> str:
        """Name all that the time of a pass depends on, apart from the model."""

    def load(
        self, plan: ModelPlan, capacity: Capacity, head: ModelPlan | None = None
    ) -> RunnerWithHead: ...

    def close(self) -> None: ...


class Platform(Protocol):
    """A back end that has not started yet. It can plan models without that slow step."""

    def plan(
        self,
        architecture: Architecture,
        checkpoint: Checkpoint,
        tensors: Mapping[str, StoredTensor],
        use: Use,
    ) -> ModelPlan: ...

    def device_memory(self) -> int | None:
        """Return the bytes of device memory that models may take, or None without a device."""

    def step_rows(self) -> StepRows:
        """Return the sizes of step that suit the hardware."""

    def pass_bytes(self, plan: ModelPlan, rows: int, head: ModelPlan | None = None) -> int:
        """Return the memory that passes of up to `rows` tokens need, beyond any process's own."""

    def start(self) -> Backend: ...


def inventory_of(architecture: Architecture, use: Use) -> Inventory:
    if use == "head":
        return Inventory.of_head(cast(DraftHead, architecture))
    return Inventory(architecture)
