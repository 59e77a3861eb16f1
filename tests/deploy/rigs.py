"""Outside programs, which `make deploy-check` provides."""

import contextlib
import shutil
import socket
import subprocess

import pytest


def program(name):
    if not (path := shutil.which(name)):
        pytest.fail(f"{name} is not on PATH: see docs/contributing.md on make deploy-check", False)
    return path


def attempt(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def output_of(name, *arguments, **options):
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@contextlib.contextmanager
def daemon(name, folder, **flags):
    """Run a program, logging to the folder. Underscores in a flag's name become dashes."""
    arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
    with (
        (folder / f"{name}.log").open("w") as log,
        subprocess.Popen([program(name), *arguments], stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(each).getsockname()[1] for each in listeners]
