"""How much a sequence may hold of the state that trails its end, and what a pass needs besides."""

from outrider.core.arrays import ceil_div
from outrider.core.batch import PAGE_TOKENS
from outrider.core.controls import MAX_DRAFT_TOKENS

# A next turn often parts from a text a few tokens before its end, so these stay within reach.
MARGIN = PAGE_TOKENS
# From the oldest snapshot that a sequence holds, over the margin and its drafts, to its end.
LONGEST_REPLAY = PAGE_TOKENS + MARGIN + MAX_DRAFT_TOKENS
# The one that a pass starts from, and one on each side of the margin.
SNAPSHOTS_EACH = 3
SHARED_SNAPSHOTS = 4


def recent_pages_each(reach: int) -> int:
    """A stretch may begin and end inside a page."""
    return ceil_div(reach + LONGEST_REPLAY, PAGE_TOKENS) + 2


def shared_recent_pages(rows: int) -> int:
    return ceil_div(rows, PAGE_TOKENS)
