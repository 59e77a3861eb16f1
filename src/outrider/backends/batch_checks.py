"""The range checks in front of every back end's kernels, which trust their indices.

On the CPU a wrong index would corrupt memory, and on a GPU it would end every later pass too.
Each back end checks the page numbers that it reads.
"""

from outrider.api.config import PAGE_TOKENS
from outrider.backends.model_runner import Capacity
from outrider.backends.step import Batch, Segment


def check_batch(batch: Batch, capacity: Capacity, vocab_size: int, is_recurrent: bool) -> None:
    """Raise `ValueError` for a token, position or state checkpoint that is out of range."""
    rows = 0
    for segment in batch:
        tokens, stop = segment.tokens, segment.start + len(segment.tokens)
        if not tokens or min(tokens) < 0 or max(tokens) >= vocab_size:
            raise ValueError("a segment is empty, or has a token that the model lacks")
        if min(segment.start, segment.anchor) < 0 or max(stop, segment.anchor) > capacity.positions:
            raise ValueError("a segment has an anchor or a position that the model lacks")
        if not 0 <= segment.outputs <= len(tokens):
            raise ValueError("a segment asks for more outputs than it has tokens")
        if segment.leaves and not capacity.has_leaves:
            raise ValueError("a segment has leaves, which the model cannot run")
        if segment.adapters and not capacity.has_adapters:
            raise ValueError("a segment has adapters, which the model cannot run")
        if not all(segment.start < position < segment.chain_stop for position in segment.leaves):
            raise ValueError("a leaf lacks a parent or a sibling in its segment")
        if (rows := rows + len(tokens)) > capacity.rows:
            raise ValueError("the batch needs buffer rows that the model lacks")
        if is_recurrent:
            _check_checkpoints(segment, capacity.state_checkpoints)
    if is_recurrent:
        written = [save.slot for segment in batch for save in segment.saves]
        read = {segment.resumes.slot for segment in batch if segment.resumes}
        if len(set(written) - read) < len(written):
            raise ValueError("the batch saves a checkpoint twice, or one that it resumes from")


def _check_checkpoints(segment: Segment, slots: int) -> None:
    resumes, stop = segment.resumes, segment.start + len(segment.tokens)
    for position, slot in [*segment.saves, resumes] if resumes else segment.saves:
        if position % PAGE_TOKENS or not 0 <= slot < slots:
            raise ValueError("a segment saves or resumes inside a page, or outside the pool")
    resumed = resumes.position if resumes else 0
    if not 0 <= resumed <= segment.start:
        raise ValueError("a segment resumes from a position that is not before it")
    if not all(resumed < save.position <= stop for save in segment.saves):
        raise ValueError("a segment saves a position that it does not pass")
