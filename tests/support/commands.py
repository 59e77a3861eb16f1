"""Runs a command or a script in this process, which has already imported what takes it longest."""

import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from outrider.cli.main import main


def run_here(entry_point, *argv, input=""):
    """Return the status and the output, as `subprocess.run` would for a process of its own."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.multiple(sys, argv=[*map(str, argv)], stdin=io.StringIO(input)),
        mock.patch("signal.signal"),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            entry_point()
        except SystemExit as ending:
            status = ending.code or 0
            if isinstance(status, str):
                print(status, file=sys.stderr)
                status = 1
    return subprocess.CompletedProcess(argv, status, out.getvalue(), err.getvalue())


def outrider(*arguments, input=""):
    return run_here(main, "outrider", *arguments, input=input)


def assert_one_error_line(result, message):
    [line] = result.stderr.splitlines()
    assert (result.returncode in (1, 2), line[:7], message in line) == (True, "error: ", True), line
