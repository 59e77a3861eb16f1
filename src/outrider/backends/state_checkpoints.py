"""What a batch may ask of the snapshots, on every back end."""

from outrider.api.config import PAGE_TOKENS
from outrider.backends.step import Batch, Segment


def check_state_checkpoints(batch: Batch, slots: int) -> None:
    """Raises `ValueError` for a batch that would corrupt recurrent state."""
    for segment in batch:
        _check_segment(segment, slots)
    written = [save.slot for segment in batch for save in segment.saves]
    read = {segment.resumes.slot for segment in batch if segment.resumes}
    if len(set(written) - read) < len(written):
        raise ValueError("the batch saves to a snapshot twice, or to one that it resumes from")


def _check_segment(segment: Segment, slots: int) -> None:
    resumes, end = segment.resumes, segment.start + len(segment.tokens)
    for position, slot in [*segment.saves, resumes] if resumes else segment.saves:
        if position % PAGE_TOKENS or not 0 <= slot < slots:
            raise ValueError("a segment has a snapshot inside a page, or outside the pool")
    resumed = resumes.position if resumes else 0
    if not 0 <= resumed <= segment.start:
        raise ValueError("a segment resumes from a position that is not before it")
    if not all(resumed < save.position <= end for save in segment.saves):
        raise ValueError("a segment saves a position that it does not pass")
