"""CI skips a slow check only if it has passed on the very same inputs."""

import importlib.metadata
import json
import re
import shutil
from datetime import date, timedelta
from functools import cache

import pytest

from tests.ci import slow_checks
from tests.ci.slow_checks import CHECKS, MAX_AGE, PACKAGE, ROOT, Check, due, inputs, record_of, run

# A project with one check, which passes if the shell script `outcome` does.
FILES = {
    "pyproject.toml": '[project]\ndependencies = ["pytest>=8"]\n',
    "Makefile": "check:\n\t@sh outcome\n",
    "outcome": "true",
    ".ci/run": "",
    "README.md": "",
    "src/outrider/server/app.py": "",
    "src/outrider/server/main.js": "",
    "src/outrider/models/patched.py": "import outrider.models.llama",
    "src/outrider/models/llama.py": "import math",
    "src/outrider/models/rope.py": "import numpy",
    "tests/ci/slow_checks.py": "",
    "tests/conftest.py": "",
    "tests/models/test_llama.py": "",
    "tests/server/test_app.py": "from tests.support import running",
    "tests/support/running.py": "from tests.support.speech import say",
    "tests/support/speech.py": "def say():\n    from outrider.models.patched import sample",
    "tests/support/workers.py": "",
}


def append(file, text="\n# an edit\n"):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as opened:
        opened.write(text)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Write the project, and let its check pass once."""
    root = tmp_path / "project"
    for name, text in FILES.items():
        append(root / name, text)
    check = Check("check", tests=("tests/server",), ignores=("models",))
    monkeypatch.setattr(slow_checks, "CHECKS", {"page": check})
    assert due(root) == ["page"]
    assert run("page", root) == 0
    return root


def test_a_pass_holds_in_another_checkout_unless_all_are_asked_for(root, tmp_path, capsys):
    clone = shutil.copytree(root, tmp_path / "clone", copy_function=shutil.copy)
    assert due(clone) == []
    assert "Skipping page: it passed on these inputs" in capsys.readouterr().err
    assert due(clone, force=True) == ["page"]


@pytest.mark.parametrize(
    ("path", "runs"),
    [
        ("src/outrider/server/app.py", True),
        ("src/outrider/server/main.js", True),
        ("src/outrider/new_package/new.py", True),
        ("src/outrider/models/patched.py", True),
        ("tests/server/test_new.py", True),
        ("tests/server/conftest.py", True),
        ("tests/conftest.py", True),
        ("tests/support/speech.py", True),
        ("tests/support/workers.py", True),
        ("pyproject.toml", True),
        ("Makefile", True),
        (".ci/run", True),
        ("src/outrider/models/llama.py", False),
        ("src/outrider/models/rope.py", False),
        ("src/outrider/server/__pycache__/app.pyc", False),
        ("tests/models/test_llama.py", False),
        ("README.md", False),
    ],
)
def test_an_edit_runs_the_check_if_it_is_to_an_input(root, path, runs):
    append(root / path)
    assert bool(due(root)) == runs


def test_a_rename_runs_the_check(root):
    (root / "src/outrider/server/main.js").rename(root / "src/outrider/server/main.mjs")
    assert due(root)


def test_a_new_release_of_a_dependency_runs_the_check(root, monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata.PathDistribution, "version", "1000")
    assert due(root)
    assert "its dependencies have changed" in capsys.readouterr().err


def test_old_dependencies_are_tried_on_every_module_that_imports_one(root):
    check = Check("check", tests=(), ignores=("models",), tries_old_dependencies=True)
    assert [file.name for file in inputs(check, root) if "models" in file.parts] == ["rope.py"]


@pytest.mark.parametrize(("age", "runs"), [(MAX_AGE / 2, False), (MAX_AGE + timedelta(1), True)])
def test_a_pass_expires(root, age, runs):
    record = record_of("page", root)
    record.write_text(
        json.dumps(json.loads(record.read_text()) | {"date": str(date.today() - age)})
    )
    assert bool(due(root)) == runs


@pytest.mark.parametrize("text", ["", "<<<<<<< HEAD", "[]", "{}", '{"date": "2026-01-01"}'])
def test_a_damaged_record_runs_the_check(root, text):
    record_of("page", root).write_text(text)
    assert due(root)


def test_a_failure_takes_back_an_earlier_pass(root):
    (root / "outcome").write_text("false")
    assert run("page", root) != 0
    assert due(root)


def test_a_pass_during_which_an_input_changed_is_not_recorded(root):
    (root / "outcome").write_text("echo >> src/outrider/server/app.py")
    assert run("page", root) == 0
    assert not record_of("page", root).exists()


def test_the_environment_cannot_narrow_a_check(root, monkeypatch):
    (root / "outcome").write_text('test -z "$PYTEST_ADDOPTS$ARGS"')
    monkeypatch.setenv("PYTEST_ADDOPTS", "--collect-only")
    monkeypatch.setenv("ARGS", "-k nothing")
    assert run("page", root) == 0


@cache
def real_inputs(name):
    return inputs(CHECKS[name], ROOT)


def test_every_path_that_a_check_ignores_exists():
    ignored = {path for check in CHECKS.values() for path in check.ignores}
    assert [path for path in ignored if not (ROOT / PACKAGE / path).exists()] == []


@pytest.mark.parametrize(
    ("name", "marker"), [("cluster", "cluster"), ("browser", "browser"), ("absent", "absent_set")]
)
def test_every_test_with_a_checks_marker_is_among_its_inputs(name, marker):
    tests = ROOT.glob("tests/**/test_*.py")
    marked = {file for file in tests if re.search(rf"mark\.{marker}\b", file.read_text())}
    assert marked
    assert marked <= set(real_inputs(name))


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("cluster", "cluster"),
        ("cluster", "service"),
        ("browser", "server"),
        ("oldest", "cli"),
        ("generic", "jit"),
        ("absent", "backends/cpu"),
        ("torch", "backends/torch"),
    ],
)
def test_a_check_depends_on_all_the_code_that_it_is_for(name, folder):
    files = set((ROOT / PACKAGE / folder).rglob("*.py"))
    assert files
    assert files <= set(real_inputs(name))


def test_ci_runs_every_check():
    calls = re.findall(r'run_if_due((?: \w+)+)[;"]', (ROOT / ".ci/run").read_text())
    assert sorted("".join(calls).split()) == sorted(CHECKS)
