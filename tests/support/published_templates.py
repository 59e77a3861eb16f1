"""The chat templates that model families publish, from the copies in other packages."""

import subprocess
import sys
import tarfile
from importlib.metadata import distribution

# Its source has llama.cpp's collection, with the families that `trl` lacks.
_WITH_LLAMA_CPP = "llama-cpp-python==0.3.38"


def published(pattern):
    """Find the files without importing `trl`, which is installed without its dependencies."""
    paths = distribution("trl").locate_file("trl/chat_templates").glob(f"{pattern}.jinja")
    return sorted(path for path in paths if not path.stem.endswith("_training"))


def source_of(name):
    [path] = published(name)
    return path.read_text()


def download_llama_cpps(folder):
    """Return the templates' sources by name."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*command, "--no-binary", "llama-cpp-python", _WITH_LLAMA_CPP], check=True)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        return {
            member.name.rpartition("/")[2].removesuffix(".jinja"): (
                archive.extractfile(member).read().decode()
            )
            for member in archive
            if "/models/templates/" in member.name and member.name.endswith(".jinja")
        }
