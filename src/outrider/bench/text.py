"""Writes a report as text: the verdict first, then the figures behind it."""

from collections.abc import Iterable, Sequence

from outrider.api.errors import printable
from outrider.bench.decoding import DecodingResult
from outrider.bench.figures import Figure
from outrider.bench.layout import listed, table
from outrider.bench.plot import terminal_plot
from outrider.bench.profile import PARTS, StepProfile
from outrider.bench.report import Report
from outrider.bench.verdict import answer

_NO_GAUGES = "No profile or hardware limits are shown: only --backend cpu measures them."


def report_text(report: Report, encoding: str) -> str:
    """Write the report, escaping any character that `encoding` lacks."""
    sections = [
        answer(report.decoding),
        _decoding_table(report.decoding),
        terminal_plot(report, encoding),
        _comparison_table(report),
        _profile_table(report.decoding),
        _limits_table(report.decoding),
        _steps_table(report),
        _notes(report),
    ]
    text = "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _decoding_table(results: Sequence[DecodingResult]) -> list[str]:
    rows = [
        ["", "Plain", "Speculative", "Speedup,", "Speedup,", "Tokens", "Acceptance", "Same"],
        ["", "tokens/s", "tokens/s", "decode", "end to end", "a step", "rate", "output"],
    ]
    rows += [
        [
            r.workload,
            f"{r.plain_tokens_per_second.median:.1f}",
            f"{r.speculative_tokens_per_second.median:.1f}",
            _ratio(r.decode_gain),
            _ratio(r.whole_request_gain),
            f"{r.tokens_per_step:.2f}",
            f"{r.accepted_tokens / r.drafted_tokens:.0%}" if r.drafted_tokens else "-",
            f"{r.identical_replies}/{r.prompts}",
        ]
        for r in results
    ]
    return table(rows)


def _comparison_table(report: Report) -> list[str]:
    alone = report.concurrency == 1
    rows = [
        [
            r.workload,
            other.name,
            f"{other.tokens_per_second.median:.1f}" if other.tokens_per_second else "-",
            _ratio(other.decode_lead),
            _ratio(other.whole_request_lead),
            _ratio(other.prefill_lead if alone else other.total_lead),
            f"{other.identical_replies}/{r.prompts}",
            f"{other.reply_tokens / r.reply_tokens:.0%}",
        ]
        for r in report.decoding
        for other in (*r.fixed, *r.against)
    ]
    leads = ["decode", "end to end", "prefill" if alone else "throughput"]
    heading = [
        ["", "", "Its decode", "Our speedup over it:", "", "", "Same", "Output length"],
        ["", "Compared with", "tokens/s", *leads, "output", "against ours"],
    ]
    return table(heading + rows) if rows else []


def _profile_table(results: Sequence[DecodingResult]) -> list[str]:
    parts = [part.replace("_", " ").capitalize() for part in PARTS]
    heading = [
        ["", "", "Mean step", "", *[""] * len(parts), "Matmuls", "Matmuls"],
        ["", "", "ms", "Tokens", *parts, "GB/s", "GMAC/s"],
    ]
    rows = [[r.workload, name, *_profile_row(p)] for r in results for name, p in r.profiles.items()]
    return table(heading + rows) if rows else []


def _profile_row(profile: StepProfile) -> list[str]:
    whole = sum(profile.milliseconds.values())
    return [
        f"{whole:.1f}",
        f"{profile.rows:.1f}",
        *(f"{profile.milliseconds[part] / whole:.1%}" for part in PARTS),
        f"{profile.gigabytes_per_second:.1f}",
        f"{profile.gigaproducts_per_second:.0f}",
    ]


def _limits_table(results: Sequence[DecodingResult]) -> list[str]:
    heading = [
        ["", "Memory bandwidth,", "Share that plain", "Int8 peak,"],
        ["", "GB/s", "decoding reaches", "GMAC/s"],
    ]
    rows = [
        [
            r.workload,
            f"{r.read_gigabytes_per_second:.1f}",
            f"{r.share_of_read_rate:.0%}",
            f"{r.peak_gigaproducts_per_second:.0f}",
        ]
        for r in results
        if r.read_gigabytes_per_second
    ]
    return table(heading + rows) if rows else [_NO_GAUGES]


def _steps_table(report: Report) -> list[str]:
    rows = [[str(s.rows), f"{s.milliseconds:.2f}", _ratio(s.one_row_steps)] for s in report.steps]
    if draft := report.draft_pass:
        rows.append(["1, draft model", f"{draft.milliseconds:.2f}", f"{draft.one_row_steps:.3f}"])
    return table([["Tokens in a forward pass", "Milliseconds", "Relative to 1 token"], *rows])


def _notes(report: Report) -> list[str]:
    notes = [f"N-gram lookup took {report.lookup_share:.2%} of the speculative runs' time."]
    if report.concurrency > 1:
        totals = _rates_listed((r.workload, r.total_tokens_per_second) for r in report.decoding)
        notes.append(f"{report.concurrency} requests ran at once; tokens/s above are per request.")
        notes.append(f"Throughput with speculation was {totals}.")
    else:
        rates = _rates_listed((r.workload, r.prefill_tokens_per_second) for r in report.decoding)
        notes.append(f"Prefill ran at {rates}.")
    return [*notes, f"{report.processor}; each figure is a median (lowest to highest)."]


def _rates_listed(rates: Iterable[tuple[str, Figure | None]]) -> str:
    return listed(f"{rate.median if rate else 0:.1f} tokens/s on {name}" for name, rate in rates)


def _ratio(figure: Figure | None) -> str:
    return f"{figure:.2f}" if figure else "-"
