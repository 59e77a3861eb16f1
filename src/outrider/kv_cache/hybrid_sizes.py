"""How much a sequence may hold of the state that trails its end, and what a pass needs besides."""

from outrider.api.config import PAGE_TOKENS
from outrider.api.controls import MAX_DRAFT_TOKENS
from outrider.system.arrays import ceil_div

# A next turn often parts from a text a few tokens before its end, so these stay within reach.
MARGIN = PAGE_TOKENS
# From the oldest snapshot that a sequence holds, over the margin and its drafts, to its end.
LONGEST_REPLAY = PAGE_TOKENS + MARGIN + MAX_DRAFT_TOKENS
# The one that a pass starts from, and one on each side of the margin.
STATE_CHECKPOINTS_EACH = 3
SHARED_STATE_CHECKPOINTS = 4


def window_pages_each(reach: int) -> int:
    """A stretch may begin and end inside a page."""
    return ceil_div(reach + LONGEST_REPLAY, PAGE_TOKENS) + 2


def shared_window_pages(rows: int) -> int:
    return ceil_div(rows, PAGE_TOKENS)
