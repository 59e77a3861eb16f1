"""The README and the pages under docs/, as GitHub reads them."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks(page):
    """Yield the page's code blocks. An indented block counts too, and has no language."""
    for token in _tokens(page):
        if token.type in ("fence", "code_block"):
            yield Block(page, token.map[0] + 1, token.info.strip(), token.content)


def links(page):
    """Return the targets of the page's links and images."""
    return [
        span.attrGet("href") or span.attrGet("src") for span in _spans(page, "link_open", "image")
    ]


def code_spans(page):
    return [span.content for span in _spans(page, "code_inline")]


def table_cells(page):
    """Return the prose of each table cell, with a `_` in place of each code span."""
    return [
        "".join("_" if span.type == "code_inline" else span.content for span in token.children)
        for before, token in pairwise(_tokens(page))
        if before.type in ("th_open", "td_open")
    ]


def anchors(page):
    seen, found = Counter(), set()
    for before, token in pairwise(_tokens(page)):
        if before.type == "heading_open":
            words = "".join(span.content for span in token.children)
            slug = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def make_targets():
    rules = re.findall(r"^([a-z][\w -]*):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    return {target for rule in rules for target in rule.split()}


def _spans(page, *kinds):
    return [span for token in _tokens(page) for span in token.children or () if span.type in kinds]


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())
