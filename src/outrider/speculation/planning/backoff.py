"""Weighs costly drafters less often while none pays. On a quick model, weighing costs too."""

from outrider.speculation.step import Reason, Step

_REFUSALS_BEFORE_A_PAUSE, _LONGEST_PAUSE = 8, 32
# The share of the time that may go into finding out that nothing has changed.
_SHARE = 0.003


class Backoff:
    """`skipped` counts the steps since the drafters were last weighed."""

    def __init__(self) -> None:
        self.skipped = self._pause = self._refusals = 0
        self._reason = Reason.COSTLY

    def skips(self, step: Step) -> bool:
        """Say whether to pass over the costly drafters, and if so give the last reason again."""
        if self.skipped >= self._pause:
            return False
        self.skipped += 1
        for each in step.scheduled:
            if each.limit:
                each.reason = self._reason
        return True

    def note_plan(self, step: Step, asked: bool, plain_seconds: float) -> None:
        reasons = {each.reason for each in step.scheduled if each.limit}
        # A drafter that only waits to catch up is soon wanted.
        is_refusal = not asked and reasons <= {Reason.COSTLY, Reason.UNLIKELY}
        self._refusals = self._refusals + 1 if is_refusal else 0
        self.skipped = self._pause = 0
        if self._refusals >= _REFUSALS_BEFORE_A_PAUSE:
            self._pause = min(
                int(step.routine_seconds() / (_SHARE * plain_seconds)), _LONGEST_PAUSE
            )
            self._reason = min(reasons)
