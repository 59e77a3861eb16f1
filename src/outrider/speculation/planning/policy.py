"""Every override of the planner in one place: `PlannerControls`, control files, a fixed length."""

import logging
import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from outrider.api.controls import MAX_DRAFT_TOKENS, PlannerControls, read_schedule
from outrider.speculation.step import ScheduledSequence

logger = logging.getLogger(__name__)

# What each sequence drafts in a step of `explore_every`, unless a length is forced.
_EXPLORING_DRAFTS = 4
_LONGEST_FILE = 4096
_COUNT = r"[0-9]{1,9}"
_SHARE = r"0?\.[0-9]+|0\.?|1(\.0*)?|[1-9](\.[0-9]*)?e-0*[1-9][0-9]?"


class DraftLimits(NamedTuple):
    """The limits on each sequence's draft tokens in one step.

    If `forced`, it drafts `max_drafted` and verifies them whatever they cost. `min_survival` and
    `max_verified` cut drafts once they exist. An `exploring` step, of `explore_every`, has no cuts.
    """

    max_drafted: int
    max_verified: int
    min_survival: float
    forced: bool
    exploring: bool = False


class DraftPolicy:
    def __init__(self, controls: PlannerControls, max_draft_tokens: int, fixed: bool) -> None:
        self.one_length = controls.lengths == "batch"
        self.probes_drafters = controls.explore_every is None
        self.probes_rows = self.probes_drafters and controls.step_costs is None
        self._controls, self._max_draft_tokens, self._fixed = controls, max_draft_tokens, fixed
        self._schedule = read_schedule(controls.schedule)
        self._length_file = _ControlFile(controls.length_file, {"force N": _COUNT})
        self._cut_file = _ControlFile(controls.cut_file, {"tau X": _SHARE, "live N": _COUNT})
        self._steps, self._warned = 0, False

    def set_text_modes(self, batch: list[ScheduledSequence]) -> None:
        """Apply `code_mode`. A sequence whose mode is not set is judged as prose."""
        setting, modes = self._controls.code_mode, [s.sequence.mode_tracker.mode for s in batch]
        if setting == "request" or (setting == "gated" and len(set(modes)) == 1):
            for each, mode in zip(batch, modes, strict=True):
                each.mode = mode

    def next_limits(self, batch_size: int) -> DraftLimits:
        """Read the control files, and return the limits for the next decoding step."""
        orders, most = self._length_file.read() | self._cut_file.read(), self._max_draft_tokens
        if "force" in orders:
            most = min(most, int(orders["force"]))
            if most < orders["force"] and not self._warned:
                self._warned = True
                logger.warning("A forced length is cut to --max-draft-tokens, which is %d", most)
        elif entry := bisect_right(self._schedule, (batch_size, MAX_DRAFT_TOKENS)):
            most = min(most, self._schedule[entry - 1][1])
        forced = self._fixed or "force" in orders

        self._steps += 1
        if (period := self._controls.explore_every) and self._steps % period == 0:
            most = most if forced else min(most, _EXPLORING_DRAFTS)
            return DraftLimits(most, most, min_survival=0.0, forced=True, exploring=True)
        verified = int(orders.get("live", most))
        drafted = most if forced else min(most, verified)  # Only forced drafts are made to be cut.
        min_survival = orders.get("tau", self._controls.min_survival)
        return DraftLimits(drafted, verified, min_survival, forced)


class _ControlFile:
    """A file that holds one order, such as "force 3". `forms` gives each order's number pattern.

    It is read at every step, because two quick edits may leave the same size and time behind.
    """

    def __init__(self, path: str | os.PathLike[str] | None, forms: Mapping[str, str]) -> None:
        self._path = None if path is None else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        self._forms = forms
        self._content: bytes | str = b""
        self._order: dict[str, float] = {}

    def read(self) -> dict[str, float]:
        """Return the order as `{word: number}`, or nothing if the planner is left to decide."""
        if self._path is not None and (content := _start_of(self._path)) != self._content:
            self._content, self._order = content, self._parse(content)
        return self._order

    def _parse(self, content: bytes | str) -> dict[str, float]:
        if isinstance(content, str):
            logger.warning("Ignoring the control file %r: %s", self._path, content)
            return {}
        text = " ".join(content.decode("utf-8-sig", errors="replace").lower().split())
        word, _, number = text.partition(" ")
        for form, pattern in self._forms.items():
            if word == form.split()[0] and re.fullmatch(pattern, number):
                return {word: float(number)}
        if text not in ("", "auto"):
            found = f"it says {text[:60]!r}, not {' or '.join(map(repr, (*self._forms, 'auto')))}"
            logger.warning("Ignoring the control file %r: %s", self._path, found)
        return {}


def _start_of(path: str) -> bytes | str:
    """Return the file's first bytes, or why they cannot be read. It need not exist yet."""
    try:
        # A named pipe must not hold up the engine.
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            return os.read(descriptor, _LONGEST_FILE)
        finally:
            os.close(descriptor)
    except (FileNotFoundError, BlockingIOError):
        return b""
    except OSError as error:
        return str(error.strerror)
