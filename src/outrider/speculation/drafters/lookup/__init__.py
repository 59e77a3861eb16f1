"""N-gram lookup: drafts copied from the sequence itself, earlier replies, or a prediction."""

from outrider.speculation.drafters.lookup.drafters import (
    BYTES_PER_TOKEN,
    LookupDrafter,
    PredictionDrafter,
)
from outrider.speculation.drafters.lookup.reply_memory import REPLY_MEMORY_BYTES

__all__ = ["BYTES_PER_TOKEN", "REPLY_MEMORY_BYTES", "LookupDrafter", "PredictionDrafter"]
