"""Draft passes that run one behind another on a device, with a single wait for them all."""

from collections.abc import Container, Iterator, Mapping

from outrider.backends.step import Feed, QueuedStep, QueuingPass, Segment, SegmentOutput, StepInput
from outrider.models.heads.readout import Readout

# Stands for a token that the host will know only after the wait.
UNKNOWN = 0


class PassChain:
    """A segment's key names its sequence, and is the same in every pass."""

    def __init__(self, runner: QueuingPass, readout: Readout) -> None:
        self._runner, self._readout = runner, readout
        self._passes: list[tuple[QueuedStep, dict[int, int]]] = []

    def queue(self, segments: Mapping[int, Segment], fed: Container[int] = ()) -> None:
        """Queue a pass. The `fed` segments run what they sampled last in the pass before."""
        places, feed = {key: place for place, key in enumerate(segments)}, None
        if self._passes:
            source, before = self._passes[-1]
            feed = Feed(source, {place: before[key] for key, place in places.items() if key in fed})
        step = StepInput(list(segments.values()), self._readout)
        self._passes.append((self._runner.queue(step, feed), places))

    def outputs(self) -> Iterator[tuple[int, SegmentOutput]]:
        """Wait, and yield each pass's outputs in turn. Later passes have overwritten the logits."""
        self._runner.wait()
        for queued, places in self._passes:
            yield from zip(places, queued.output().segments, strict=True)
