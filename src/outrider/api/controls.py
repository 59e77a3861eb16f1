"""Defines the optional overrides of the planner, and reads their tables."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple, get_args

from outrider.api.errors import ConfigError, check_choice, check_count, check_number, refuse

DraftLengths = Literal["request", "batch"]
CodeMode = Literal["request", "gated", "off"]

MAX_DRAFT_TOKENS = 64
_LARGEST = 2**31 - 1
_LEAST_MILLISECONDS = 1e-6


@dataclass(frozen=True, kw_only=True)
class PlannerControls:
    """Overrides how the planner chooses draft lengths. None is needed, and none changes a reply.

    Attributes:
        step_costs: Milliseconds for a forward pass by its number of tokens, used instead of
            measuring: a mapping, or text like "2:29.7,3:33.1". Other sizes are interpolated.
        expert_costs: For a mixture of experts, the first estimates of the milliseconds for a step,
            for each active expert and for each token: three numbers, or text like "27,0.6,0.5".
        schedule: The most draft tokens for a request by batch size: (first size, last size, tokens)
            triples, or text like "1:7,2-4:5" or "[[1,1,7],[2,4,5]]".
        lengths: Choose a draft length for each "request", or one for the whole "batch".
        code_mode: Track acceptance in code and tool calls apart from prose: by "request", only
            while the whole batch is in the same kind of text ("gated"), or never ("off").
        min_survival: Skip draft tokens whose chance of acceptance is below this.
        explore_every: Verify whole drafts in every Nth step, to keep measuring acceptance, or never
            for 0. By default, this takes about 1% of the time.
        length_file: A file that is read at every step. `force N` in it drafts N tokens.
        cut_file: Another such file. `tau X` sets `min_survival`, and `live N` verifies at most N.
        log_file: The planner's predictions and their outcomes are appended to it as JSON lines.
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
        if self.explore_every is not None:
            check_count("explore_every", self.explore_every, 0, _LARGEST)
        check_number("min_survival", self.min_survival, 0, 1)
        for name in ("length_file", "cut_file", "log_file"):
            path = getattr(self, name)
            if not isinstance(path, str | os.PathLike | None) or "\0" in str(path):
                refuse(name, "a path", path)


class ExpertCosts(NamedTuple):
    """Gives the seconds that a step of a mixture of experts takes, by its parts."""

    base: float
    per_expert: float
    per_row: float


def read_expert_costs(given: str | Sequence[float] | None) -> ExpertCosts | None:
    if given is None:
        return None
    form = "base,e,u: three times in milliseconds, of which e is above 0, like 27,0.635,0.542"
    with _expecting("expert_costs", form, given):
        base, e, u = map(float, _entries(given) if isinstance(given, str) else given)
        for ms, least in ((base, 0), (e, _LEAST_MILLISECONDS), (u, 0)):
            check_number("a time", ms, least, _LARGEST)
    return ExpertCosts(base / 1000, e / 1000, u / 1000)


def read_step_costs(given: str | Mapping[int, float] | None) -> dict[int, float]:
    """Return the seconds of a forward pass by its number of tokens, in rising order."""
    if given is None:
        return {}
    form = "tokens:milliseconds for two or more numbers of tokens, like 2:29.7,3:33.1"
    with _expecting("step_costs", form, given):
        if isinstance(given, str):
            pairs = [entry.split(":") for entry in _entries(given)]
            points = sorted((int(rows), float(ms)) for rows, ms in pairs)
        else:
            points = sorted(given.items())
        for rows, ms in points:
            check_count("tokens", rows, 1, _LARGEST)
            check_number("a time", ms, _LEAST_MILLISECONDS, _LARGEST)
        check_count("distinct points", len(dict(points)), max(len(points), 2))
    # Measured times wobble, but more tokens never truly cost less.
    times = accumulate((ms / 1000 for _, ms in points), max)
    return {int(rows): seconds for (rows, _), seconds in zip(points, times, strict=True)}


def read_schedule(given: str | Sequence[Sequence[int]] | None) -> list[tuple[int, int]]:
    """Return the first batch size of each range with its most draft tokens, in rising order."""
    if given is None:
        return []
    form = (
        f"ranges of batch sizes that do not overlap, each with 0 to {MAX_DRAFT_TOKENS} drafts, "
        "like 1:7,2-4:5 or [[1,1,7],[2,4,5]]"
    )
    with _expecting("schedule", form, given):
        entries = _parse_schedule(given) if isinstance(given, str) else given
        ranges, covered = sorted((first, last, drafts) for first, last, drafts in entries), 0
        check_count("ranges", len(ranges), 1)
        for first, last, drafts in ranges:
            check_count("the first size", first, covered + 1)
            check_count("the last size", covered := last, first, _LARGEST)
            check_count("drafts", drafts, 0, MAX_DRAFT_TOKENS)
    return [(int(first), int(drafts)) for first, _, drafts in ranges]


def _parse_schedule(text: str) -> Any:
    if "[" in text:
        return json.loads(unquoted(text))
    pairs = [(sizes.split("-", 1), n) for sizes, n in (e.split(":") for e in _entries(text))]
    return [(int(sizes[0]), int(sizes[-1]), int(drafts)) for sizes, drafts in pairs]


def _entries(text: str) -> list[str]:
    return [entry for entry in re.split(r"[,\n]", unquoted(text)) if entry.strip()]


def unquoted(text: str) -> str:
    """Strip the quotes that Compose files and wrappers often leave around a value."""
    return text.strip().strip("'\"")


@contextmanager
def _expecting(name: str, form: str, given: object) -> Iterator[None]:
    """Report any fault in a table by showing the form that the whole table must have."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        refuse(name, form, given)
