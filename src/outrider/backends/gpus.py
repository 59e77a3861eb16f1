"""Counts the GPUs that CUDA would offer this process, without PyTorch.

Only the driver knows all that hides one: CUDA_VISIBLE_DEVICES, MIG and a container's rights. But
once it has started in a process, no fork of that can use it. So a child asks, by running this file.
"""

import ctypes
import os
import subprocess
import sys

_DRIVER = "libcuda.so.1"
_WAKING_SECONDS = 60


def visible_gpus() -> int:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    command = [sys.executable, "-I", "-S", __file__]
    try:
        ctypes.CDLL(_DRIVER)  # loading does not start it, and most machines stop here
        answer = subprocess.run(command, capture_output=True, timeout=_WAKING_SECONDS, check=True)
        return int(answer.stdout.splitlines()[-1])  # a preloaded library may print too
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return 0


def _ask_the_driver() -> int:
    driver, count = ctypes.CDLL(_DRIVER), ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


if __name__ == "__main__":
    print(_ask_the_driver())
