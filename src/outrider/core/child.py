"""Runs one of our own modules in a child process, for work that may kill whoever does it."""

import os
import subprocess
import sys
from typing import Any


def run_module(name: str, *arguments: str, **options: Any) -> subprocess.CompletedProcess[bytes]:
    """It imports from where we do, and never from the working folder."""
    return subprocess.run(
        [sys.executable, "-P", "-m", name, *arguments],
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
        **options,
    )
