"""The contract of one step: what a back end is given, and what it gives back.

The input is plain data. The back end runs the forward pass, samples, and returns token ids.
Logits stay where they were computed, unless someone asks for them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol, runtime_checkable

from outrider.api.adapters import AdapterScales
from outrider.backends.row_sampling import Sample, SamplingRun
from outrider.models.heads.readout import Readout
from outrider.system.arrays import FloatArray

# A batch has at most this many segments, so that a device needs room for only so many page tables.
MAX_SEGMENTS = 256
# And at most this many output rows, since their logits take more memory than the rest of a pass.
MAX_OUTPUTS = 2 * MAX_SEGMENTS


class StateCheckpoint(NamedTuple):
    """The `slot` that holds every recurrent layer's state after `position` tokens, a page's end."""

    position: int
    slot: int


@dataclass(slots=True)
class Segment:
    """The tokens that a step adds to one sequence: a prefill chunk, or one token and its drafts.

    The tokens take the positions from `start` on. Position p keeps its keys and values in page
    `pages[p // PAGE_TOKENS]`. Only the last `outputs` tokens get logits.

    Attributes:
        window_pages: The page table of sliding-window and recurrent layers, which have a pool of
            their own. An entry that no token reads may be any page. The default is `pages`.
        resumes: Recurrent layers start from this checkpoint, or else from zeros at position 0, and
            replay the inputs in the window pages up to `start`. The checkpoint is only read.
        saves: The checkpoints to write. They lie past `resumes`, and perhaps before `start`.
        anchor: For a draft head, the number of the sequence's tokens that the target has computed.
        leaves: The positions of its last few tokens, which are second choices for those positions.
            A leaf is stored in turn like any token. But it sees only what precedes its position,
            and itself as if it lay there, so its logits have the bits that they would have there.
        short: The whole sequence uses LongRoPE's short factors, and ends within `short_context`.
        adapters: The LoRA adapters that its rows use, in the order of their ids.
        sampling: What to sample from its output rows, which are numbered from 0. A `QueuingPass`
            reads it once the pass is under way, so there it may be a generator that plans the runs.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int
    window_pages: Sequence[int] | None = None
    resumes: StateCheckpoint | None = None
    saves: Sequence[StateCheckpoint] = ()
    anchor: int = 0
    leaves: Sequence[int] = ()
    short: bool = False
    adapters: AdapterScales = ()
    sampling: Iterable[SamplingRun] = ()

    @property
    def window_table(self) -> Sequence[int]:
        return self.pages if self.window_pages is None else self.window_pages

    @property
    def chain_stop(self) -> int:
        """Return the position after the last token that is not a leaf."""
        return self.start + len(self.tokens) - len(self.leaves)

    @property
    def positions(self) -> list[int]:
        return [*range(self.start, self.chain_stop), *self.leaves]


Batch = Sequence[Segment]


class StepInput(NamedTuple):
    """One forward pass over a ragged batch, and the sampling that follows it.

    `readout` converts a draft head's output to logits. For a whole model, it only trims the
    padding of the vocabulary.
    """

    segments: Batch
    readout: Readout | None = None


class Logits(Protocol):
    """A handle on one segment's output rows, which the runner's next step overwrites."""

    def sample(self, run: SamplingRun) -> Iterator[Sample]:
        """Sample rows whose rules were not known before the step, such as a grammar's mask."""

    def retain(self, row: int) -> "Logits":
        """Return a handle on a copy of one row, which outlives the step."""

    def to_host(self) -> FloatArray:
        """Return the rows as the model produced them. On a GPU this is a large copy."""


class SegmentOutput(NamedTuple):
    """The `samples` of each of a segment's runs, up to the first that rejects a draft token.

    A back end that samples on the host draws each sample only when it is read.
    """

    samples: Sequence[Iterator[Sample]]
    logits: Logits


class StepOutput(NamedTuple):
    """The result of a step, which is valid until the runner's next one.

    `experts_touched` is the number of experts that ran, averaged over the MoE layers.
    """

    segments: Sequence[SegmentOutput]
    experts_touched: float


class QueuedStep(Protocol):
    """A step that a device may still be working on."""

    def output(self) -> StepOutput:
        """Return the result, after `QueuingPass.wait`. Only its samples outlive the next step."""


class Feed(NamedTuple):
    """Tokens that go from the `source` step to a later one, without the host seeing them.

    `segments` maps a segment of the later step to the one of the source whose last row's sample
    replaces its first token. A failed sample is fed as token 0.
    """

    source: QueuedStep
    segments: Mapping[int, int]


@runtime_checkable
class QueuingPass(Protocol):
    """A forward pass on a device that works on its own, while the host does something else.

    There it is waiting that costs, so drafters queue all their passes and then wait once.
    """

    def queue(self, step: StepInput, feed: Feed | None = None) -> QueuedStep:
        """Start a step after those before it. Its readout must have no selector or clusters."""

    def wait(self) -> None:
        """Wait for every step that has been queued."""


def output_rows(batch: Batch) -> list[slice]:
    """Return the place of each segment's outputs among those of the whole batch."""
    bounds = accumulate((segment.outputs for segment in batch), initial=0)
    return [slice(start, stop) for start, stop in pairwise(bounds)]
