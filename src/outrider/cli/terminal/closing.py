"""Writes the line after a reply: its speed, and what speculation did for it."""

from outrider.api.results import Completion, SpeculationStats, Stats
from outrider.cli.terminal.legend import Legend
from outrider.cli.terminal.screen import DIM, Phrase
from outrider.speculation.advice import REASONS_IN_WORDS
from outrider.speculation.step import Reason

_VISIBLE_GAIN = 1.05


def closing_line(reply: Completion, legend: Legend) -> list[Phrase]:
    speculation = reply.stats.speculation
    phrases = [Phrase(f"[{_speed(reply.stats)}", DIM)]
    for place, (drafter, count) in enumerate(speculation.by_drafter.items()):
        phrases += [
            Phrase(", " if place else "; draft tokens accepted: ", DIM),
            legend.sample(drafter),
            Phrase(f" {count.accepted}/{count.drafted}", DIM),
        ]
    cut_off = "; stopped at the token limit" if reply.finish_reason == "length" else ""
    return [*phrases, Phrase(f"{_why_idle(speculation)}{cut_off}]", DIM)]


def stopped_line(tokens: int) -> list[Phrase]:
    return [Phrase(f"[stopped after {_counted(tokens)}]", DIM)]


def _speed(stats: Stats) -> str:
    parts, speculation = [_counted(stats.completion_tokens)], stats.speculation
    if speculation.steps:  # Steps are counted from the second token.
        parts.append(f"{stats.tokens_per_second:.1f} tokens/s")
        if Reason.OFF.value not in speculation.stood_down:
            parts.append(f"estimated gain {speculation.estimated_gain:.1f}x")
    return ", ".join(parts)


def _why_idle(stats: SpeculationStats) -> str:
    idle = sum(stats.stood_down.values())
    if 2 * idle <= stats.steps or (stats.by_drafter and stats.estimated_gain >= _VISIBLE_GAIN):
        return ""
    commonest = REASONS_IN_WORDS[next(iter(stats.stood_down))]
    return f"; not drafting in {idle} of {stats.steps} steps: {commonest}"


def _counted(tokens: int) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}"
