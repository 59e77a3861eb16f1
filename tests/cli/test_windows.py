"""On Windows the first thing that anyone sees is the advice to use WSL."""

import subprocess
import sys

import pytest

# The standard library loads as on this system, but without the modules that Windows lacks.
AS_ON_WINDOWS = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "readline", "resource", "termios"]))
import outrider.cli.main
sys.platform = "win32"
"""


@pytest.mark.parametrize(
    "use", ["outrider.cli.main.run(['serve', 'a/model'], {})", "from outrider import LLM"]
)
def test_windows_is_told_to_use_wsl(use):
    done = subprocess.run([sys.executable, "-c", AS_ON_WINDOWS + use], capture_output=True)
    assert done.returncode == 1
    assert done.stderr.decode().strip().endswith("run `wsl --install`, and install it in WSL")
