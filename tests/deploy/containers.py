"""Runs a container's command in this environment, with the image's stand-ins on its paths."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.deploy.manifests import DEPLOY, dockerfile

IMAGE = DEPLOY / "image"
LOOPBACK = ["--host", "127.0.0.1", "--port", "0"]
# llmaz's own check of a llama.cpp server.
REQUEST = {"prompt": "Building a website can be done in 10 simple steps:", "n_predict": 128}
# Random weights may end a reply at once, and are too quick for any draft to pay.
WHOLE_REPLY = {"ignore_eos": True, "seed": 1}
FREE_ROWS = ["--step-costs", "1:1000,256:1001"]


def process_of(container, *more):
    """Return keywords for `subprocess`. The folder stands for /app, which has ./llama-server."""
    command = container.get("command") or json.loads(dict(dockerfile())["ENTRYPOINT"])
    programs = [IMAGE / "bin", Path(sys.executable).parent, os.environ["PATH"]]
    modules = [IMAGE / "site-packages", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        each["name"]: each["value"] for each in container.get("env", []) if "value" in each
    }
    variables["PATH"] = os.pathsep.join(map(str, programs))
    variables["PYTHONPATH"] = os.pathsep.join(map(str, modules))
    return {
        "args": [*command, *map(str, [*container.get("args", []), *more])],
        "env": os.environ | variables | {"HF_HUB_OFFLINE": "1"},
        "cwd": IMAGE / "bin",
    }


def settings_of(container):
    """Return the settings that the server would run with."""
    options = process_of(container, "--dry-run")
    result = subprocess.run(**options, capture_output=True, text=True, timeout=100, check=False)
    assert result.returncode == 0, result.stderr
    return {name: entry["value"] for name, entry in json.loads(result.stdout)["settings"].items()}


def started(container, *more):
    return client_of_process(**process_of(container, *more, *LOOPBACK))


@contextlib.contextmanager
def client_of_process(**options):
    """Start the server, and yield an HTTP client that also has its `process` and `banner`."""
    with subprocess.Popen(**options, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = ""
            while not (url := re.search(r"Serving +(http://\S+)", banner)):
                line = process.stderr.readline()
                assert line, f"the server ended early:\n{banner}"
                banner += line
            with httpx.Client(base_url=url[1], timeout=60) as client:
                client.process, client.banner = process, banner
                yield client
        finally:
            process.terminate()


def drafts_accepted_from(reply, draft):
    """Count by drafter, since n-gram lookup's drafts are in `timings` too."""
    by_drafter = reply["speculation"]["by_drafter"]
    return sum(n["accepted"] for name, n in by_drafter.items() if Path(draft).stem in name)
