"""Scores the planner's predictions in a plan log against always predicting the base rate.

    python benchmarks/calibration.py plan.jsonl

A Brier score is the mean squared error of the predictions. The base rate is the log's own mean
outcome, which the planner could not have known. Skill is 1 - Brier / the base rate's Brier.
"""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from outrider.api.errors import ConfigError, OutriderError
from outrider.bench.layout import table
from outrider.system.files import read_text

_BANDS = 5


@dataclass(frozen=True)
class Outcome:
    drafter: str
    chance: float
    right: bool


@dataclass(frozen=True)
class Score:
    """`skill` is None if every outcome was the same, since the base rate is then perfect."""

    drafts: int
    mean_chance: float
    base_rate: float
    brier: float
    base_rate_brier: float
    skill: float | None


@dataclass(frozen=True)
class Calibration:
    overall: Score
    by_drafter: dict[str, Score]
    by_chance: dict[str, Score]


def read_outcomes(path: Path) -> Iterator[Outcome]:
    *whole_lines, last = read_text(path, ConfigError).split("\n")
    for number, line in enumerate([*whole_lines, last], start=1):
        try:
            entry = json.loads(line) if line.strip() else None
        except ValueError:
            if number > len(whole_lines):  # a running server has not finished writing it
                return
            raise ConfigError(f"{path}, line {number} is not JSON") from None
        match entry:
            case {
                "event": "outcome",
                "drafter": str(drafter),
                "chance": int() | float() as chance,
                "right": bool(right),
            } if 0 <= chance <= 1:
                yield Outcome(drafter, chance, right)
            case {"event": "outcome"}:
                raise ConfigError(f"{path}, line {number} lacks a valid drafter, chance or right")


def score(outcomes: Sequence[Outcome]) -> Score:
    base_rate = fmean(outcome.right for outcome in outcomes)
    brier = fmean((outcome.chance - outcome.right) ** 2 for outcome in outcomes)
    base_rate_brier = base_rate * (1 - base_rate)
    return Score(
        drafts=len(outcomes),
        mean_chance=fmean(outcome.chance for outcome in outcomes),
        base_rate=base_rate,
        brier=brier,
        base_rate_brier=base_rate_brier,
        skill=1 - brier / base_rate_brier if base_rate_brier else None,
    )


def calibration(outcomes: Sequence[Outcome]) -> Calibration:
    drafters: dict[str, list[Outcome]] = defaultdict(list)
    bands: dict[str, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        band = min(int(outcome.chance * _BANDS), _BANDS - 1)
        bands[f"{band / _BANDS:.1f} to {(band + 1) / _BANDS:.1f}"].append(outcome)
        drafters[outcome.drafter].append(outcome)
    return Calibration(
        score(outcomes),
        {name: score(drafters[name]) for name in sorted(drafters)},
        {name: score(bands[name]) for name in sorted(bands)},
    )


def lines(result: Calibration) -> list[str]:
    scores = [
        [
            name,
            str(s.drafts),
            f"{s.base_rate:.3f}",
            f"{s.brier:.4f}",
            f"{s.base_rate_brier:.4f}",
            "-" if s.skill is None else f"{s.skill:.1%}",
        ]
        for name, s in [("all", result.overall), *result.by_drafter.items()]
    ]
    reliability = [
        [band, str(s.drafts), f"{s.mean_chance:.3f}", f"{s.base_rate:.3f}"]
        for band, s in result.by_chance.items()
    ]
    return [
        *table([["Drafter", "Drafts", "Base rate", "Brier", "Base rate's", "Skill"], *scores]),
        "",
        *table([["Chance", "Drafts", "Predicted", "Right"], *reliability]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("logs", type=Path, nargs="+", metavar="LOG", help="several are pooled")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    arguments = parser.parse_args()
    try:
        outcomes = [outcome for path in arguments.logs for outcome in read_outcomes(path)]
    except OutriderError as error:
        sys.exit(f"error: {error}")
    if not outcomes:
        sys.exit("error: the log holds no outcomes")
    result = calibration(outcomes)
    print(json.dumps(asdict(result)) if arguments.json else "\n".join(lines(result)))


if __name__ == "__main__":
    main()
