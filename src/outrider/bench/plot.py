"""Plots decode speeds as bars, for a terminal or as an SVG file."""

from dataclasses import dataclass
from html import escape

from outrider.api.errors import printable
from outrider.bench.decoding import DecodingResult
from outrider.bench.figures import Figure
from outrider.bench.layout import table
from outrider.bench.report import Report

_TERMINAL_CELLS = 36
_BLOCK = "\N{LOWER SEVEN EIGHTHS BLOCK}"
_GREY, _BLUE, _PALE_BLUE, _ORANGE = "#9aa3ad", "#1f6feb", "#9ec5fe", "#e0912f"
# In pixels.
_MARGIN, _ROW, _BAR, _LONGEST_BAR, _CAPTION, _CHARACTER = 20, 24, 16, 420, 130, 8


@dataclass(frozen=True)
class _Bar:
    label: str
    colour: str
    rate: Figure
    gain: Figure | None = None

    @property
    def caption(self) -> str:
        return f"{self.rate.median:.1f}" + (f" ({self.gain.median:.2f}x)" if self.gain else "")


def terminal_plot(report: Report, encoding: str) -> list[str]:
    groups = {result.workload: _bars_of(result) for result in report.decoding}
    block = _BLOCK if _BLOCK.encode(encoding, "ignore") else "#"
    scale = _TERMINAL_CELLS / max(bar.rate.median for bars in groups.values() for bar in bars)
    rows = []
    for workload, bars in groups.items():
        for bar in bars:
            blocks = block * max(1, round(scale * bar.rate.median))
            rows.append([workload if bar is bars[0] else "", bar.label, f"{blocks} {bar.caption}"])
    return ["Decode tokens/s (speedup over plain decoding)", *table(rows)]


def svg_plot(report: Report) -> str:
    groups = {result.workload: _bars_of(result) for result in report.decoding}
    every_bar = [bar for bars in groups.values() for bar in bars]
    scale = _LONGEST_BAR / max(bar.rate.high for bar in every_bar)
    left = 2 * _MARGIN + _CHARACTER * max(len(bar.label) for bar in every_bar)
    title = f"{report.model} on {report.processor}"
    legend = "Decode tokens/s: median, range, and speedup over plain decoding"
    y = _MARGIN + _ROW // 2
    shapes = [_text(_MARGIN, y, title, bold=True), _text(_MARGIN, y + _ROW, legend)]
    y += _ROW
    for workload, bars in groups.items():
        y += _ROW * 3 // 2
        shapes.append(_text(_MARGIN, y, workload, bold=True))
        for bar in bars:
            y += _ROW
            shapes += _svg_bar(bar, left, y, scale)
    longest_heading = _CHARACTER * max(map(len, [title, *groups]))
    width = max(left + _LONGEST_BAR + _CAPTION, 2 * _MARGIN + longest_heading)
    height = y + _ROW
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" font-family="sans-serif" font-size="13">',
        f"<title>{escape(printable(title))}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    return "\n".join([*opening, *shapes, "</svg>\n"])


def _svg_bar(bar: _Bar, left: int, y: int, scale: float) -> list[str]:
    low, high = left + scale * bar.rate.low, left + scale * bar.rate.high
    return [
        _text(_MARGIN, y, bar.label),
        f'<rect x="{left}" y="{y - _BAR // 2}" width="{scale * bar.rate.median:.1f}" '
        f'height="{_BAR}" fill="{bar.colour}"/>',
        f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{y}" y2="{y}" stroke="black"/>',
        _text(round(high) + _CHARACTER, y, bar.caption),
    ]


def _text(x: int, middle: int, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x}" y="{middle + 4}"{weight}>{escape(printable(text))}</text>'


def _bars_of(result: DecodingResult) -> list[_Bar]:
    bars = [
        _Bar("plain", _GREY, result.plain_tokens_per_second),
        _Bar("speculative", _BLUE, result.speculative_tokens_per_second, result.decode_gain),
    ]
    for other in (*result.fixed, *result.against):
        if rate := other.tokens_per_second:
            colour = _PALE_BLUE if other in result.fixed else _ORANGE
            bars.append(_Bar(other.name, colour, rate, other.decode_gain))
    return bars
