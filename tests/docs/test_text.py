"""What the manual's text names exists, and what the product has is in the manual."""

import dataclasses
import inspect
import re
from functools import cache
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import outrider
from outrider.cli.settings.own import SETTINGS
from outrider.models.families import FAMILIES
from tests.cli.peer_tables import TABLES
from tests.docs.manual import (
    PAGES,
    ROOT,
    anchors,
    blocks,
    code_spans,
    links,
    make_targets,
    table_cells,
)
from tests.support.running import client_of

PACKAGE = ROOT / "src/outrider"
# The manual names these, though they are no part of the repository.
FOREIGN_PATHS = {"original/", "metal/", "deploy/compose/.env"}
FOREIGN_FLAGS = {"--build-arg", "--gpus", "--revisions"}
FOREIGN_FLAGS |= {"--edit-format", "--openai-api-key"}
NOT_FOR_USERS = {"CHANGELOG.md", "docs/architecture.md", "docs/contributing.md"}
# Code spans do not count, so a cell may list any number of flags or fields.
MOST_WORDS_IN_A_CELL = 25

each_page = pytest.mark.parametrize("page", PAGES)


def words_in(*pages):
    return {word for page in pages for span in code_spans(page) for word in span.split()}


@cache
def source():
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("benchmarks/**/*.py")]
    return "".join(file.read_text() for file in files)


@cache
def paths():
    """Return the repository's paths, each with a leading slash. Folders end with one too."""
    folders = ("src", "tests", "benchmarks", "deploy", "docs", "examples", ".ci")
    found = (path for folder in folders for path in (ROOT / folder).glob("**/*"))
    files = [f"/{path.relative_to(ROOT)}" for path in found if "__pycache__" not in path.parts]
    return {*files, *(f"{file.rpartition('/')[0]}/" for file in files)}


@each_page
def test_links_lead_somewhere(page):
    broken = []
    for link in map(urlsplit, links(page)):
        if link.scheme:
            continue
        file = (ROOT / page).parent / link.path if link.path else ROOT / page
        if not file.exists() or (link.fragment and link.fragment not in anchors(file.resolve())):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_links_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


@pytest.mark.parametrize("page", [page for page in PAGES if page not in NOT_FOR_USERS])
def test_a_page_begins_with_what_to_type(page):
    """Only the README first says what the project is."""
    first = next(blocks(page))
    assert first.language in ("sh", "python")
    assert first.line <= (12 if page == "README.md" else 3)


def paragraphs_in_cells(page):
    return [
        cell
        for cell in table_cells(page)
        if sum(any(map(str.isalnum, word)) for word in cell.split()) > MOST_WORDS_IN_A_CELL
    ]


@each_page
def test_no_table_cell_is_a_paragraph(page):
    assert not paragraphs_in_cells(page)


def test_only_prose_makes_a_cell_a_paragraph(tmp_path):
    flags, longest = "`--flag`; " * 40, " ".join(["word"] * MOST_WORDS_IN_A_CELL)
    cells = [flags, longest, f"{longest} [more](page.md)"]
    (page := tmp_path / "page.md").write_text("| Heading |\n|---|\n|" + "|\n|".join(cells) + "|")
    assert paragraphs_in_cells(page) == [f"{longest} more"]


@each_page
def test_files_and_folders_exist(page):
    """A path may be given from any folder above it."""
    ours = r"(?:\.ci/|\w[\w/-]*(?:/|\.py))|(?:tests|deploy|benchmarks|\.ci)/[\w./-]+"
    named = {word for word in words_in(page) if re.fullmatch(ours, word)} - FOREIGN_PATHS
    assert not {name for name in named if not any(p.endswith(f"/{name}") for p in paths())}


@each_page
def test_flags_and_make_targets_exist(page):
    flags = {word for word in words_in(page) if re.fullmatch(r"--\w[\w-]*", word)} - FOREIGN_FLAGS
    known = {f"--{prefix}{name}" for name in SETTINGS for prefix in ("", "no-")}
    tables = [table for guide in TABLES.values() for table in guide.values()]
    known |= {spelling for table in tables for flag in table for spelling in flag.spellings}
    assert not {flag for flag in flags - known if not re.search(rf"{flag}(?![\w-])", source())}
    targets = {span.split()[1] for span in code_spans(page) if span.startswith("make ")}
    assert not targets - make_targets()


def test_every_setting_is_described():
    said = words_in(*PAGES)
    assert not {name for name in SETTINGS if not {f"--{name}", f"--no-{name}"} & said}


def test_every_make_target_is_described():
    assert not make_targets() - words_in("docs/contributing.md")


def test_every_package_is_described():
    packages = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert not packages - words_in("docs/architecture.md")


def test_every_family_is_described():
    assert not {name.removesuffix("_text") for name in FAMILIES} - words_in("docs/models.md")


def test_every_public_name_is_described():
    said = words_in("docs/python-api.md")
    assert not set(outrider.__all__) - said

    names = set(inspect.signature(outrider.LLM).parameters) - {"model"}
    names |= {name for name in vars(outrider.LLM) if not name.startswith("_")}
    for each in (getattr(outrider, name) for name in outrider.__all__):
        if dataclasses.is_dataclass(each):
            names |= {field.name for field in dataclasses.fields(each)}
    said |= words_in("docs/speculation.md", "docs/drafters.md")
    assert not names - {word.removesuffix("()") for word in said}


def test_every_route_and_metric_of_our_own_is_described(target):
    with client_of(target) as http:
        routes = http.get("/openapi.json").json()["paths"]
        families = list(text_string_to_metric_families(http.get("/metrics").text))
    named = {route.replace("{name}", "NAME").replace("{response_id}", "ID") for route in routes}
    assert not named - words_in("docs/http-api.md")

    ours = {each.name for each in families if each.name.startswith("outrider_")}
    said = {
        f"outrider_{name}".removesuffix("_total")
        for word in words_in("docs/operations.md")
        for name in expanded(word)
    }
    assert ours
    assert not ours - said


def expanded(word):
    """`a_{b,c}` stands for `a_b` and `a_c`."""
    before, choices, after = re.fullmatch(r"([^{]*)\{?([^}]*)\}?(.*)", word).groups()
    return [before + choice + after for choice in choices.split(",")]
