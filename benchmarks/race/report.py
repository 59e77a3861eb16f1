"""Rewrites the tables of docs/performance.md and the README from docs/performance.json.

    python -m race.report

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function's here, perhaps
followed by a file type.
"""

import re
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from race import results

from outrider.bench.figures import Figure
from outrider.bench.profile import PARTS

Data = dict[str, Any]
Rows = Iterator[list[str]]
PAGES = results.DOCS / "performance.md", results.DOCS.parent / "README.md"
_PLAIN, _LOOKUP, _DRAFT = (f"Outrider: {name}" for name in ("plain", "lookup", "draft"))


class Final:
    """One workload's samples, by entrant."""

    def __init__(self, samples: Data) -> None:
        self.samples = samples
        self.peers = [name for name in samples if not name.startswith("Outrider")]
        self.plain_peers = [name for name in self.peers if ": plain" in name]

    def rate(self, name: str, measure: str = "decode") -> str:
        return f"{statistics.median(self.samples[name][measure]):.0f}"

    def lead(self, ours: str, others: list[str], measure: str = "decode") -> Figure:
        """Return the ratios, prompt by prompt, over whichever of the others is hardest to beat."""
        speeds = self._speeds(ours, measure)
        pairs = (zip(speeds, self._speeds(other, measure), strict=True) for other in others)
        leads = (Figure.of(a / b for a, b in each if a and b) for each in pairs)
        return min(leads, key=lambda figure: figure.median)

    def _speeds(self, name: str, measure: str) -> list[float]:
        """Whole requests are scaled to the length of our reply, since engines word theirs anew."""
        own = self.samples[name]
        if measure != "whole":
            return own[measure]
        lengths = self.samples[_PLAIN]["tokens"]
        replies = zip(own["seconds"], own["decode"], own["tokens"], lengths, strict=True)
        return [rate and 1 / (took + (ours - made) / rate) for took, rate, made, ours in replies]


def _by_workload(data: Data, kind: str, rows: dict[str, Callable[[Final], str]]) -> Rows:
    finals = [Final(samples) for samples in data[f"final {kind}"].values()]
    for title, cell in rows.items():
        yield [title, *map(cell, finals)]


def headline(data: Data, kind: str) -> Rows:
    def times(ours: str, others: str, measure: str = "decode") -> Callable[[Final], str]:
        return lambda f: f"{f.lead(ours, getattr(f, others, [others]), measure).median:.2f}x"

    def from_speculation(final: Final) -> str:
        whole, kernels = final.lead(_DRAFT, final.peers), final.lead(_PLAIN, final.plain_peers)
        return f"{whole.median / kernels.median:.2f}x"

    yield [kind, "Chat", "Code edits", "Questions about a document"]
    rows = {
        "Tokens a second": lambda f: f.rate(_DRAFT),
        "**Over its own plain decoding**": times(_DRAFT, _PLAIN),
        "The same, over whole requests": times(_DRAFT, _PLAIN, "whole"),
        "With no draft model": times(_LOOKUP, _PLAIN),
        "With no draft model, over whole requests": times(_LOOKUP, _PLAIN, "whole"),
        "**Over the fastest other engine**": times(_DRAFT, "peers"),
        "The part that is kernels": times(_PLAIN, "plain_peers"),
        "The part that is speculation": from_speculation,
        "Over it, for whole requests": times(_DRAFT, "peers", "whole"),
        "Over it, with no draft model": times(_LOOKUP, "peers"),
    }
    yield from _by_workload(data, kind, rows)


def race(data: Data, kind: str) -> Rows:
    leads = "Outrider's lead in decoding", "In prefill", "Over whole requests"
    yield [kind, "Engine and setting", "Decoding, tokens/s", "Prefill, tokens/s", *leads]
    for workload, samples in data[f"final {kind}"].items():
        final = Final(samples)
        for name in _DRAFT, _LOOKUP, _PLAIN, *final.peers:
            row = [workload * (name == _DRAFT), name, final.rate(name), final.rate(name, "prefill")]
            decode, *others = (
                final.lead(_DRAFT, [name], m) for m in ("decode", "prefill", "whole")
            )
            cells = f"{decode:.2f}", *(f"{each.median:.2f}" for each in others)
            yield row + [cell * (name != _DRAFT) for cell in cells]


def quality(data: Data) -> Rows:
    yield ["Engine", *(f"{bits} bits" for bits in results.TYPES.values())]
    kinds = [data["quality"][kind] for kind in results.TYPES]
    for engine in kinds[0]:
        figures = (each[engine] for each in kinds)
        yield [engine, *(f"{f['divergence']:.4f}, {f['same top token']:.1%}" for f in figures)]


def profile(data: Data) -> Rows:
    parts = (part.replace("_", " ").capitalize() for part in PARTS)
    yield ["Run", "Step, ms", "Tokens in the pass", *parts, "Share of a bare read"]
    for kind, workloads in data["profile"].items():
        for workload, figures in workloads.items():
            for mode, own in figures["profiles"].items():
                total = sum((times := own["milliseconds"]).values())
                share = f"{Figure(**figures['share_of_read_rate']):.0%}" * (mode == "plain")
                row = [f"{kind}, {workload}, {mode}", f"{total:.0f}", f"{own['rows']:.1f}"]
                yield [*row, *(f"{times[part] / total:.1%}" for part in PARTS), share]


def sets(data: Data) -> Rows:
    counts = "2", "4", "8", "16"
    yield ["File", "Instruction set", "1 token, ms", "2 tokens, relative to 1", *counts[1:]]
    for kind, by_set in data["sets"].items():
        for name, times in by_set.items():
            ratios = (f"{Figure.of_ratios(times[rows], times['1']).median:.2f}" for rows in counts)
            yield [kind, f"`{name}`", f"{statistics.median(times['1']):.1f}", *ratios]


def scaling(data: Data, kind: str) -> Rows:
    passes = data["scaling"][kind]
    threads = [
        each if "," in each else f"{each}, projected" for each in next(iter(passes.values()))
    ]
    yield ["Milliseconds, by threads", *threads]
    for name, times in passes.items():
        yield [name, *(f"{each:.{int(each < 100) + int(each < 1)}f}" for each in times.values())]


def rewritten(page: str, data: Data) -> str:
    tables = {each.__name__: each for each in (headline, race, quality, profile, sets, scaling)}

    def table(match: re.Match[str]) -> str:
        name, *kind = match[1].split()
        heading, *rows = (f"| {' | '.join(row)} |" for row in tables[name](data, *kind))
        rule = "|---" * (heading.count("|") - 1) + "|"
        return "\n".join([f"<!-- {match[1]} -->", heading, rule, *rows, "", "<!-- end -->"])

    return re.sub(r"<!-- (\w+(?: \w+)?) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rewritten(path.read_text(), results.load()))
