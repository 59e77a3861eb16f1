"""Turns the settings and the control files into the limits of one step."""

import logging
import os
import re
from bisect import bisect_right
from collections.abc import Mapping
from typing import NamedTuple

from outrider.api.controls import MAX_DRAFT_TOKENS, PlannerControls, read_schedule
from outrider.system.files import decode_text

logger = logging.getLogger(__name__)

_LONGEST_FILE = 4096
_COUNT = r"[0-9]{1,9}"
_SHARE = r"0?\.[0-9]+|0\.?|1(\.0*)?|[1-9](\.[0-9]*)?e-0*[1-9][0-9]?"


class Limits(NamedTuple):
    """
    Attributes:
        most_drafted: The most tokens to draft for a request.
        forced: Draft that many, and verify them whatever they cost.
        min_survival, most_verified: Cuts that apply once the drafts exist.
    """

    most_drafted: int
    forced: bool
    min_survival: float
    most_verified: int


class Overrides:
    def __init__(self, controls: PlannerControls, most: int, fixed: bool) -> None:
        self._most, self._fixed = most, fixed
        self._warned = False
        self._min_survival = controls.min_survival
        self._schedule = read_schedule(controls.schedule)
        self._length_file = ControlFile(controls.length_file, {"force N": _COUNT})
        self._cut_file = ControlFile(controls.cut_file, {"tau X": _SHARE, "live N": _COUNT})

    def limits(self, batch_size: int) -> Limits:
        orders = self._length_file.read() | self._cut_file.read()
        most = self._most
        if "force" in orders:
            most = min(most, int(orders["force"]))
            if most < orders["force"] and not self._warned:
                self._warned = True
                logger.warning("A forced length is cut to --max-draft-tokens, which is %d", most)
        elif entry := bisect_right(self._schedule, (batch_size, MAX_DRAFT_TOKENS)):
            most = min(most, self._schedule[entry - 1][1])
        return Limits(
            most_drafted=most,
            forced=self._fixed or "force" in orders,
            min_survival=orders.get("tau", self._min_survival),
            most_verified=int(orders.get("live", most)),
        )


class ControlFile:
    """Read at every step, because two quick edits may leave the same size and time behind."""

    def __init__(self, path: str | os.PathLike[str] | None, forms: Mapping[str, str]) -> None:
        """`forms` gives the pattern of the number in each order, such as "force N"."""
        self._path = None if path is None else os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        self._forms = forms
        self._content: bytes | str = b""
        self._order: dict[str, float] = {}

    def read(self) -> dict[str, float]:
        """Its order as `{word: number}`, or nothing, which means adapt."""
        if self._path is not None and (content := _start_of(self._path)) != self._content:
            self._content, self._order = content, self._parse(content)
        return self._order

    def _parse(self, content: bytes | str) -> dict[str, float]:
        if isinstance(content, str):
            logger.warning("Cannot read %r (%s); adapting", self._path, content)
            return {}
        text = " ".join(decode_text(content, errors="replace").lower().split())
        word, _, number = text.partition(" ")
        for form, pattern in self._forms.items():
            if word == form.split()[0] and re.fullmatch(pattern, number):
                return {word: float(number)}
        if text not in ("", "auto"):
            expected = " or ".join(map(repr, (*self._forms, "auto")))
            logger.warning("%r says %r, not %s; adapting", self._path, text[:60], expected)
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
