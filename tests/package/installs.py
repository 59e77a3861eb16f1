"""Installs the project as users do, each way in a new environment, and tries it there.

    python tests/package/installs.py [wheel] [git] [oldest]

It needs only the standard library. `git` installs the last commit. `oldest` takes each dependency
at its lower bound, and needs the oldest Python that the project supports, for their wheels.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def wheel(home):
    home.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", ROOT)
    return list(home.folder.glob("dist/*.whl"))


def git(home):
    (home.programs / "git").symlink_to(shutil.which("git"))
    return [f"git+{ROOT.as_uri()}"]


def oldest(home):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for each in project["dependencies"])
    return [ROOT, *(f"{bound[1]}=={bound[2]}" for bound in bounds)]


# Each gives what `pip install` is given.
WAYS = {way.__name__: way for way in (wheel, git, oldest)}


class Home:
    """A folder outside the checkout, whose virtual environment is all that PATH holds."""

    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "venv/bin"
        venv.create(self.programs.parent, symlinks=True, with_pip=True)
        self._variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "OUTRIDER_")) and name not in ("CC", "CXX")
        }
        self._variables["PATH"] = str(self.programs)
        self._variables["OUTRIDER_CACHE"] = os.environ.get("TEST_CACHE") or str(folder / "cache")

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments]
        subprocess.run(command, cwd=self.folder, env=self._variables, check=True)


def main(names):
    if unknown := set(names) - set(WAYS):
        sys.exit(f"{', '.join(sorted(unknown))}: the ways to install are {', '.join(WAYS)}")
    for name in names or WAYS:
        print(f"Installing: {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix="outrider-") as folder:
            home = Home(Path(folder))
            try:
                wanted = WAYS[name](home)
                home.run(
                    "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:", *wanted
                )
                home.run("python", "-I", Path(__file__).with_name("first_use.py"))
            except subprocess.CalledProcessError:
                sys.exit(f"Failed: {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
