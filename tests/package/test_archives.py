"""What the wheel and the sdist hold and declare. installs.py tries them out."""

import ast
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.package.installs import ROOT

PACKAGE = ROOT / "src/outrider"
IN_THE_SDIST = {
    ".gitignore",
    "CHANGELOG.md",
    "README.md",
    "docs",
    "examples",
    "pyproject.toml",
    "src",
}
# What a checkout that has been worked in may hold.
LITTER = ("model.gguf", ".env", "venv/pyvenv.cfg", "src/outrider/__pycache__/llm.cpython-311.pyc")
USERS_EXTRAS = ("gpu", "ray", "train")
PROJECT_OF_MODULE = {"yaml": "pyyaml"}


def build(folder, kind):
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", kind]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    [archive] = (folder / kind).iterdir()
    return archive


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in IN_THE_SDIST:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)
    for name in LITTER:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture(scope="module")
def wheel(checkout):
    return build(checkout, "wheel")


@pytest.fixture(scope="module")
def unpacked_sdist(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked")
    with tarfile.open(build(checkout, "sdist")) as archive:
        archive.extractall(folder, filter="data")
    [top] = folder.iterdir()
    return top


@pytest.fixture(scope="module")
def requirements(wheel):
    """Return the requirements that users get, with or without an extra."""
    [metadata] = (each for each in zipfile.Path(wheel).iterdir() if each.suffix == ".dist-info")
    settings = [{"extra": extra, "sys_platform": "linux"} for extra in USERS_EXTRAS]
    declared = map(Requirement, PathDistribution(metadata).requires)
    return [
        each for each in declared if not each.marker or any(map(each.marker.evaluate, settings))
    ]


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == {f"outrider/{name}" for name in files_under(PACKAGE)}
    data = ("py.typed", "bench/built_in_prompts.toml", "server/page/static/index.html")
    assert {f"outrider/{name}" for name in data} < held


def test_the_sdist_holds_nothing_stray_and_builds_the_same_wheel(unpacked_sdist, wheel):
    assert {path.name for path in unpacked_sdist.iterdir()} == IN_THE_SDIST | {"PKG-INFO"}
    assert not list(unpacked_sdist.rglob("*.pyc"))
    assert build(unpacked_sdist, "wheel").read_bytes() == wheel.read_bytes()


def test_what_is_declared_is_what_is_imported(requirements):
    modules = set()
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module)
    outside = {name.partition(".")[0] for name in modules} - {"outrider", *sys.stdlib_module_names}
    imported = {canonicalize_name(PROJECT_OF_MODULE.get(name, name)) for name in outside}
    assert imported == {canonicalize_name(each.name) for each in requirements}


def test_every_dependency_has_a_lower_bound(requirements):
    bounded = [each for each in requirements if any(s.operator == ">=" for s in each.specifier)]
    assert bounded == requirements
