"""Gathers the wheels that `check.py` needs on a machine that has only a PyTorch image.

python benchmarks/gpu/bundle.py FOLDER
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# These are large, and the image has them for PyTorch and Numba.
OF_THE_IMAGE = {"llvmlite", "numpy"}
FOR_THE_TESTS = {"httpx", "hypothesis", "loguru", "pytest", "pytest-timeout", "pytest-xdist"}
FOR_THE_TESTS |= {"transformers"}  # An image's own may be too old for the newest families.
GLIBC_MINORS = range(17, 36)


def name_of(requirement: str) -> str:
    return re.match(r"[\w-]+", requirement)[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="the GPU machine's (%(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its processor (%(default)s)")
    parser.add_argument("--references", nargs="*", default=[], help="to take without their needs")
    arguments = parser.parse_args()
    folder, project = (
        arguments.folder,
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
    )
    wanted = [each for each in project["dependencies"] if name_of(each) not in OF_THE_IMAGE]
    wanted += [
        each for each in project["optional-dependencies"]["test"] if name_of(each) in FOR_THE_TESTS
    ]
    for stale in folder.glob("*.whl"):
        stale.unlink()

    pip = sys.executable, "-m", "pip", "--quiet"
    download = [*pip, "download", "--dest", folder, "--only-binary=:all:"]
    download += ["--python-version", arguments.python_version]
    download += [f"--platform=manylinux_2_{minor}_{arguments.machine}" for minor in GLIBC_MINORS]
    download += [f"--platform=manylinux2014_{arguments.machine}"]
    subprocess.run([*download, *wanted], check=True)
    if arguments.references:
        subprocess.run([*download, "--no-deps", *arguments.references], check=True)
    # Outrider runs from the checkout, but reads its version from this.
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in OF_THE_IMAGE:
            wheel.unlink()
    print(f"{folder} holds {sum(each.stat().st_size for each in folder.iterdir()) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
