"""Decides which of CI's slow checks must run, and records those that pass.

    python -m tests.ci.slow_checks due [--all]   print the checks that must run, and say why
    python -m tests.ci.slow_checks run NAME      run a check, and record it if it passes
    python -m tests.ci.slow_checks inputs NAME   list the files that a check depends on

A pass is recorded in .ci/passed/, as digests of the check's inputs. A check is skipped only while
its inputs match that record, so the choice needs no git history and no cache. Commit the records:
without that, CI only takes longer.
"""

import argparse
import ast
import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = "src/outrider"
# No digest covers new releases of browsers, of the extras or of indirect dependencies.
MAX_AGE = timedelta(days=30)
_INPUTS_OF_ALL = ("pyproject.toml", "Makefile", ".ci/run", "tests/ci/slow_checks.py")
# With any of these, make or pytest could pass without running the whole check.
_NARROWING_VARIABLES = ("PYTEST_ADDOPTS", "MAKEFLAGS", "GNUMAKEFLAGS", "PROPERTY_EXAMPLES")


@dataclass(frozen=True)
class Check:
    """A make target, and what can break it.

    Its inputs are its `tests`, the modules that they import, and all of the package but the paths
    in `ignores`. So a new package is an input until someone decides otherwise. Ignore a path only
    if the check never runs it, or if a fault there would also fail a test that always runs.
    """

    target: str
    tests: tuple[str, ...]
    ignores: tuple[str, ...]
    arguments: str = ""
    # Whether a module that imports a dependency is an input even in an ignored path.
    tries_old_dependencies: bool = False


# These compute tokens in the same way wherever the server runs, and `make test` checks them.
_INFERENCE = (
    "backends/cpu/kernels",
    "backends/torch",
    "kv_cache",
    "models",
    "sampling",
    "structured_output/gbnf",
    "text",
    "weights",
)
# Imports point down, so tests of the layers below these never run them.
_ABOVE_LLM = ("bench", "cli", "cluster", "server", "training")
_ABOVE_BACKENDS = ("engine", "frontend", "llm.py", "loading", "service", "speculation")
_INSTALLS = ("tests/package/installs.py", "tests/package/first_use.py")
# Exactness with heads, windows and recurrent layers would take three minutes more.
_ON_TORCH = (
    "tests/backends/test_leaves.py",
    "tests/backends/torch",
    "tests/models",
    "tests/pooling",
    "tests/engine/test_exactness.py",
    "tests/engine/test_sampler_chain.py",
    "tests/speculation/drafters/heads/test_references.py",
)
# For the checks that CI runs at low priority. They may get a tenth of a core for minutes, and they
# end the run, so no worker may be left alone with a long file.
_BEHIND = "--timeout 1500 --dist worksteal"

CHECKS = {
    "cluster": Check(
        "test-cluster",
        tests=("tests/cluster",),
        ignores=(*_INFERENCE, "bench", "frontend/chat", "server/page/static", "speculation"),
    ),
    "browser": Check(
        "test-browser",
        tests=("tests/server/page",),
        ignores=(*_INFERENCE, "backends", "bench", "cli", "jit", "structured_output"),
    ),
    "oldest": Check(
        "test-install",
        tests=_INSTALLS,
        ignores=(*_INFERENCE, "cluster", "engine", "frontend", "speculation", "structured_output"),
        arguments="oldest",
        tries_old_dependencies=True,
    ),
    # `oldest` tries the source in a clean environment, and `make test` on the newest dependencies.
    "wheel": Check("test-install", tests=_INSTALLS, ignores=(".",), arguments="wheel"),
    "generic": Check(
        "test-generic",
        tests=("tests/jit", "tests/backends/cpu", "tests/engine/test_exactness.py"),
        ignores=(*_ABOVE_LLM, "backends/torch", "frontend", "structured_output", "text"),
        arguments=_BEHIND,
    ),
    "absent": Check(
        "test-absent",
        tests=(
            "tests/backends/cpu/test_absent_sets.py",
            "tests/backends/cpu/test_macos.py",
        ),
        ignores=(*_ABOVE_LLM, *_ABOVE_BACKENDS, "backends/torch", "structured_output", "text"),
        arguments=_BEHIND,
    ),
    "torch": Check(
        "test-torch",
        tests=_ON_TORCH,
        ignores=(*_ABOVE_LLM, "frontend/chat", "structured_output/gbnf", "text"),
        arguments=" ".join([_BEHIND, *_ON_TORCH]),
    ),
}


def inputs(check, root):
    """Return the files whose change makes the check run again."""
    package = root / PACKAGE
    files = {root / name for name in _INPUTS_OF_ALL} | _test_inputs(check, root)
    for file in _files_under(package):
        ignored = any(file.is_relative_to(package / path) for path in check.ignores)
        if not ignored or (check.tries_old_dependencies and _imports_a_dependency(file)):
            files.add(file)
    return sorted(files)


def _test_inputs(check, root):
    """Return the tests, their helpers at any depth, and the source that those import by name."""
    waiting = {file for path in check.tests for file in _files_under(root / path)}
    for test in [file for file in waiting if file.name.startswith("test_")]:
        folders = (root / folder for folder in test.relative_to(root).parents)
        waiting |= {folder / "conftest.py" for folder in folders}
        waiting.add(root / "tests/support/workers.py")  # a plugin, named in pyproject.toml
    found = set()
    while waiting:
        if not (file := waiting.pop()).is_file() or file in found:
            continue
        found.add(file)
        if not file.is_relative_to(root / PACKAGE):
            for module in _imported_modules(file):
                for path in (folder / module.replace(".", "/") for folder in (root, root / "src")):
                    waiting |= {path.with_suffix(".py"), path / "__init__.py"}
    return found


def _files_under(path):
    if not path.exists():
        raise FileNotFoundError(path)
    files = (file for file in (path, *path.rglob("*")) if file.is_file())
    return [file for file in files if "__pycache__" not in file.parts]


def _imported_modules(file):
    """Yield each dotted name that the file's imports may mean as a module."""
    for node in ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _imports_a_dependency(file):
    """Say whether the file imports what a plain install brings. The extras have no oldest check."""
    imported = {module.partition(".")[0] for module in _imported_modules(file)}
    return bool(imported - {"outrider", "ray", "torch", "triton", *sys.stdlib_module_names})


def _dependency_versions(root):
    requirements = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    names = (re.match(r"[\w.-]+", requirement)[0] for requirement in requirements)
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return [sys.version_info[:2], *(each.version for each in found)]


def digests(check, root):
    files = [
        (str(file.relative_to(root)), hashlib.sha256(file.read_bytes()).hexdigest())
        for file in inputs(check, root)
    ]
    parts = {"files": files, "dependencies": _dependency_versions(root)}
    return {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}


def record_of(name, root):
    return root / ".ci/passed" / f"{name}.json"


def reason_to_run(name, root):
    """Return why the check must run, or None if it has passed on these very inputs."""
    try:
        record = json.loads(record_of(name, root).read_text())
        passed = date.fromisoformat(record["date"])
    except (OSError, ValueError, KeyError, TypeError):
        return "it has no readable record of a pass"
    for part, digest in digests(CHECKS[name], root).items():
        if record.get(part) != digest:
            return f"its {part} have changed since it passed on {passed}"
    if abs(date.today() - passed) > MAX_AGE:
        return f"it last passed on {passed}, and a pass lasts {MAX_AGE.days} days"
    return None


def due(root, force=False):
    """Return the names of the checks that must run, and explain each choice on stderr."""
    names = []
    for name in CHECKS:
        if reason := "all checks were asked for" if force else reason_to_run(name, root):
            names.append(name)
            print(f"Running {name}: {reason}", file=sys.stderr)
        else:
            record = record_of(name, root).relative_to(root)
            print(f"Skipping {name}: it passed on these inputs, says {record}", file=sys.stderr)
    return names


def run(name, root):
    """Run the check and return its exit status. Only a pass on unchanged inputs leaves a record."""
    check, record = CHECKS[name], record_of(name, root)
    before = digests(check, root)
    record.unlink(missing_ok=True)
    variables = {key: value for key, value in os.environ.items() if key not in _NARROWING_VARIABLES}
    command = ["make", check.target, f"ARGS={check.arguments}"]
    status = subprocess.run(command, cwd=root, env=variables).returncode
    if status == 0 and digests(check, root) == before:
        record.parent.mkdir(exist_ok=True)
        record.write_text(json.dumps({"date": str(date.today()), **before}, indent=2) + "\n")
    return status


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, prog="slow_checks")
    commands.add_parser("due").add_argument("--all", action="store_true")
    for command in ("run", "inputs"):
        commands.add_parser(command).add_argument("name", choices=CHECKS)
    arguments = parser.parse_args()
    if arguments.command == "due":
        print(*due(ROOT, force=arguments.all))
    elif arguments.command == "run":
        sys.exit(run(arguments.name, ROOT))
    else:
        print(*(file.relative_to(ROOT) for file in inputs(CHECKS[arguments.name], ROOT)), sep="\n")


if __name__ == "__main__":
    main()
