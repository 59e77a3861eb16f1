"""The plan log: predictions and outcomes as JSON lines. It holds no text and no token ids."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from outrider.api.errors import ConfigError
from outrider.speculation.step import Bid, Step

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._path = Path(path).expanduser().absolute()
            self._path.open("a").close()
        except (OSError, RuntimeError) as error:  # RuntimeError: no such user's home
            raise ConfigError(f"cannot write the plan log: {error}") from None
        self._lines: list[str] = []
        self._warned = False

    def note_step(self, step: Step, predicted_seconds: float) -> None:
        self._note(
            "step",
            {
                "requests": len(step.bids),
                "rows": step.load(with_drafts=True).rows,
                "experts": round(step.experts_touched, 2),
                "predicted_ms": round(1000 * predicted_seconds, 3),
                "verify_ms": round(1000 * step.verify_seconds, 3),
                "draft_ms": round(1000 * step.draft_seconds, 3),
            },
        )

    def note_draft(self, bid: Bid, accepted: int) -> None:
        self._note(
            "draft",
            {
                "request": bid.track.subject.id,
                "drafters": [guess.drafter for guess in bid.guesses],
                "survivals": [round(survival, 4) for survival in bid.survivals()],
                "verified": bid.verified,
                "accepted": accepted,
                "exploring": bid.exploring,
                "stood_down": None if bid.verified else bid.reason,
            },
        )

    def note_outcome(self, bid: Bid, drafter: str, chance: float, right: bool) -> None:
        about = {"request": bid.track.subject.id, "drafter": drafter, "mode": bid.mode}
        self._note("outcome", about | {"chance": round(chance, 4), "right": right})

    def flush(self) -> None:
        """Opened anew each time, so that the file can be rotated or removed."""
        lines, self._lines = self._lines, []
        try:
            with self._path.open("a") as file:
                file.writelines(lines)
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot write the plan log (%s); going on without it", error)
            self._warned = True

    def _note(self, event: str, fields: Mapping[str, object]) -> None:
        self._lines.append(json.dumps({"event": event, **fields}) + "\n")
