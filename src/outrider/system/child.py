"""Runs one of our own modules in a child process, for work that may kill whoever does it."""

import os
import subprocess
import sys
from typing import Any


def run_module(name: str, *arguments: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
    command = _command(name, *arguments)
    return subprocess.run(command, capture_output=True, env=_environment(), check=False, **options)


def start_module(name: str, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(_command(name), env=_environment(), **options)


def _command(name: str, *arguments: str) -> list[str]:
    """With -P, the child never imports from the working folder."""
    return [sys.executable, "-P", "-m", name, *arguments]


def _environment() -> dict[str, str]:
    """The child imports from where this process does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
