"""How many window pages and state checkpoints a sequence can need, and a forward pass besides."""

from outrider.api.config import PAGE_TOKENS
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.system.arrays import ceil_div

# A chat's next turn often differs from the last in its final few tokens, so a sequence keeps
# the state to resume from any of this many.
MARGIN = PAGE_TOKENS
# The most tokens from a sequence's oldest checkpoint, over the margin and a draft, to its end.
LONGEST_REPLAY = PAGE_TOKENS + MARGIN + MAX_DRAFT_TOKENS
# A sequence has the checkpoint that its pass starts from, and one on each side of the margin.
CHECKPOINTS_PER_SEQUENCE = 3
SHARED_CHECKPOINTS = 4


def window_pages_per_sequence(reach: int) -> int:
    """Return the most window pages of one sequence, whose rows read `reach` positions back."""
    return ceil_div(reach + LONGEST_REPLAY, PAGE_TOKENS) + 2  # both ends may lie inside a page


def shared_window_pages(rows: int) -> int:
    """Return the window pages that a pass of `rows` fills before it releases older ones."""
    return ceil_div(rows, PAGE_TOKENS)
