"""Runs one of our own modules in a child process, for work that may crash or hang."""

import os
import subprocess
import sys
from typing import Any

# With -P, the child never imports from the working folder.
_PYTHON = (sys.executable, "-P", "-m")


def start_module(name: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*_PYTHON, name, *arguments], env=_environment(), **options)


def _environment() -> dict[str, str]:
    """Make the child import from the same places as this process."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
