"""The plan log: predictions and outcomes as JSON lines. It holds no text and no token ids."""

import json
import logging
import os
from pathlib import Path

from outrider.api.errors import ConfigError
from outrider.speculation.drafters.interface import Proposal
from outrider.speculation.step import ScheduledSequence, Step

logger = logging.getLogger(__name__)


class PlanLog:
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
            event="step",
            requests=len(step.scheduled),
            rows=step.load(with_drafts=True).rows,
            experts=round(step.experts_touched, 2),
            predicted_ms=round(1000 * predicted_seconds, 3),
            verify_ms=round(1000 * step.verify_seconds, 3),
            draft_ms=round(1000 * step.draft_seconds, 3),
        )

    def note_draft(self, scheduled: ScheduledSequence) -> None:
        self._note(
            event="draft",
            request=scheduled.sequence.id,
            drafters=[draft.drafter for draft in scheduled.drafts],
            survivals=[round(survival, 4) for survival in scheduled.survivals()],
            verified=scheduled.verified,
            leaves=[leaf.depth for leaf in scheduled.leaves],
            accepted=scheduled.accepted,
            leaf_accepted=bool(scheduled.kept_leaf),
            exploring=scheduled.exploring,
            stood_down=None if scheduled.verified else scheduled.reason,
        )

    def note_outcomes(
        self, scheduled: ScheduledSequence, proposal: Proposal, outcomes: list[bool]
    ) -> None:
        about = {"request": scheduled.sequence.id, "drafter": proposal.drafter}
        for chance, right in zip(proposal.chances, outcomes, strict=False):
            self._note(
                event="outcome", **about, mode=scheduled.mode, chance=round(chance, 4), right=right
            )

    def flush(self) -> None:
        """Append the new lines. The file is opened each time, so that it can be rotated."""
        lines, self._lines = self._lines, []
        try:
            with self._path.open("a") as file:
                file.writelines(lines)
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot write the plan log (%s); going on without it", error)
            self._warned = True

    def _note(self, **fields: object) -> None:
        self._lines.append(json.dumps(fields) + "\n")
