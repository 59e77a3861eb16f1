"""Optional overrides of what the planner would work out for itself."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, NoReturn, get_args

from outrider.api.errors import ConfigError, check_choice, check_count

DraftLengths = Literal["request", "batch"]
CodeMode = Literal["request", "gated", "off"]

MAX_DRAFT_TOKENS = 64
_MAX_COUNT = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class PlannerControls:
    """None of these is needed, and none changes a reply.

    Attributes:
        step_costs: Milliseconds for a step by its rows, in place of measured ones: a mapping, or
            text like "2:29.7,3:33.1". Linear between and beyond the points.
        expert_costs: For a mixture of experts, where learning starts: a step takes `base`
            milliseconds, `e` more for each expert that its mean layer touches, and `u` more for
            each row. Three numbers, or text like "27,0.635,0.542".
        schedule: The most drafts for a request by batch size: (first size, last size, drafts)
            triples, or text like "1:7,2-4:5" or "[[1,1,7],[2,4,5]]".
        lengths: Choose a draft length for each "request", or one for the whole "batch".
        code_mode: Keep separate rates for code and tool calls by "request", only while the whole
            batch is in the same kind of text ("gated"), or never ("off").
        min_survival: Verify no draft that is less likely than this to be kept.
        explore_every: Lift all cuts in every Nth step, or never for 0. By default, exploring takes
            about 1% of the time.
        length_file: A file that may say `force N`, and may be changed at any time.
        cut_file: The same, for `tau X` (a `min_survival`) or `live N` (verify at most N drafts).
        log_file: Predictions and outcomes are appended to it as JSON lines.
    """

    step_costs: str | Mapping[int, float] | None = None
    expert_costs: str | Sequence[float] | None = None
    schedule: str | Sequence[Sequence[int]] | None = None
    lengths: DraftLengths = "request"
    code_mode: CodeMode = "request"
    min_survival: float = 0.0
    explore_every: int | None = None
    length_file: str | os.PathLike[str] | None = None
    cut_file: str | os.PathLike[str] | None = None
    log_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        read_step_costs(self.step_costs)
        if read_expert_costs(self.expert_costs) and self.step_costs is not None:
            raise ConfigError("give step_costs, which are fixed, or expert_costs, but not both")
        read_schedule(self.schedule)
        check_choice("lengths", self.lengths, get_args(DraftLengths))
        check_choice("code_mode", self.code_mode, get_args(CodeMode))
        check_count("explore_every", self.explore_every, 0, _MAX_COUNT)
        if not (isinstance(self.min_survival, Real) and 0 <= self.min_survival <= 1):
            _refuse("min_survival", "a number from 0 to 1", self.min_survival)
        for name in ("length_file", "cut_file", "log_file"):
            path = getattr(self, name)
            if not isinstance(path, str | os.PathLike | None) or "\0" in str(path):
                _refuse(name, "a path", path)


class ExpertCosts(NamedTuple):
    """In seconds."""

    base: float
    per_expert: float
    per_row: float


def read_expert_costs(given: str | Sequence[float] | None) -> ExpertCosts | None:
    if given is None:
        return None
    form = "base,e,u: three times in milliseconds, of which e is above 0, like 27,0.635,0.542"
    try:
        base, e, u = map(float, _entries(given) if isinstance(given, str) else given)
    except (ValueError, TypeError, OverflowError):
        _refuse("expert_costs", form, given)
    if not (e >= 1e-6 and all(0 <= ms <= _MAX_COUNT for ms in (base, e, u))):
        _refuse("expert_costs", form, given)
    return ExpertCosts(base / 1000, e / 1000, u / 1000)


def read_step_costs(given: str | Mapping[int, float] | None) -> dict[int, float]:
    """Seconds by rows, in rising order."""
    if given is None:
        return {}
    form = "rows:milliseconds for two or more row counts, like 2:29.7,3:33.1"
    try:
        if isinstance(given, str):
            pairs = [entry.split(":") for entry in _entries(given)]
            points = sorted((int(rows), float(ms)) for rows, ms in pairs)
        else:
            points = sorted(given.items())
        valid = all(_is_count(rows, 1) and 0 < ms < math.inf for rows, ms in points)
    except (ValueError, TypeError, AttributeError):
        _refuse("step_costs", form, given)
    if not valid or len(dict(points)) < max(len(points), 2):
        _refuse("step_costs", form, given)
    # Measured times wobble, but more rows never truly cost less.
    times = accumulate((ms / 1000 for _, ms in points), max)
    return {int(rows): seconds for (rows, _), seconds in zip(points, times, strict=True)}


def read_schedule(given: str | Sequence[Sequence[int]] | None) -> list[tuple[int, int]]:
    """The first batch size of each range with its most drafts, in rising order."""
    if given is None:
        return []
    form = (
        f"ranges of batch sizes that do not overlap, each with 0 to {MAX_DRAFT_TOKENS} drafts, "
        "like 1:7,2-4:5 or [[1,1,7],[2,4,5]]"
    )
    try:
        entries = _parse_schedule(given) if isinstance(given, str) else given
        ranges = sorted((first, last, drafts) for first, last, drafts in entries)
    except (ValueError, TypeError, RecursionError):
        _refuse("schedule", form, given)
    valid = all(
        _is_count(first, 1) and _is_count(last, first) and _is_count(drafts, 0, MAX_DRAFT_TOKENS)
        for first, last, drafts in ranges
    )
    if not (ranges and valid) or any(b[0] <= a[1] for a, b in pairwise(ranges)):
        _refuse("schedule", form, given)
    return [(int(first), int(drafts)) for first, _, drafts in ranges]


def _parse_schedule(text: str) -> Any:
    if "[" in text:
        return json.loads(unquoted(text))
    pairs = [(sizes.split("-", 1), n) for sizes, n in (e.split(":") for e in _entries(text))]
    return [(int(sizes[0]), int(sizes[-1]), int(drafts)) for sizes, drafts in pairs]


def _entries(text: str) -> list[str]:
    return [entry for entry in re.split(r"[,\n]", unquoted(text)) if entry.strip()]


def unquoted(text: str) -> str:
    """Compose files and wrappers often pass the quotes along."""
    return text.strip().strip("'\"")


def _is_count(value: object, low: int, high: int = _MAX_COUNT) -> bool:
    return isinstance(value, Integral) and low <= int(value) <= high


def _refuse(name: str, expected: str, value: object) -> NoReturn:
    raise ConfigError(f"{name} must be {expected}, not {repr(value)[:200]}")
