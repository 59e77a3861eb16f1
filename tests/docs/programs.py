"""For each program that the manual calls: runs it, or checks all that can be checked without it."""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import re
import runpy
import subprocess
import sys
import tomllib
from dataclasses import replace
from functools import reduce
from itertools import cycle
from pathlib import Path
from unittest import mock

import httpx
import pytest
import yaml

from outrider.cli.main import main
from outrider.server.listener import HttpServer
from tests.deploy.manifests import dockerfile
from tests.docs.manual import ROOT, make_targets

# Programs that touch nothing of ours, so that there is nothing to check but their syntax.
EXEMPT = {"source": "activates an environment", "tee": "writes a file", "cat": "reads a file"}
EXEMPT |= dict.fromkeys(("codex", "claude", "opencode", "aider", "cn"), "tests/agents runs it")

_URL = re.compile(r"^https?://[^/]+")
_FOLDER_VARIABLES = ("HF_HOME", "OUTRIDER_CACHE")
_ON_LOOPBACK = ["--host", "127.0.0.1", "--port", "0"]
_SHORT = {
    "bench": ["--count", "1", "--max-tokens", "4"],
    "chat": ["--max-tokens", "16"],
    "generate": ["--max-tokens", "16"],
}


def check(command, server_url):
    """Every URL in the command is pointed at this server."""
    # `--against` takes each server once, and this one has two names.
    names = cycle([server_url, server_url.replace("127.0.0.1", "localhost")])
    words = [_URL.sub(next(names), word) if _URL.match(word) else word for word in command.words]
    if command.program not in EXEMPT:
        assert command.program in _CHECKS, f"no check is known for {command.program}"
        with contextlib.chdir(command.folder):
            _CHECKS[command.program](replace(command, words=words))


def outrider(command):
    """Runs it, short and on loopback. What needs Ray, a GPU or minutes gets only a dry run."""
    name, words = command.words[0], command.words
    variables = {k: v for k, v in command.variables.items() if k not in _FOLDER_VARIABLES}
    if name == "cache":  # which must not prune the kernels of the other tests
        variables["OUTRIDER_CACHE"] = str(command.folder / "cache")
    if name == "cache" or {"--help", "--version", "--dry-run"} & set(words):
        _run(words, variables)
        return
    report = json.loads(_run([*words, "--dry-run"], variables))["settings"]
    settings = {key: entry["value"] for key, entry in report.items()}
    if settings["replicas"] or settings["backend"] == "torch" or "cuda" in str(settings["device"]):
        return
    if name == "serve":
        _serve(words, variables)
    elif name != "train":
        _run([*words, *_SHORT.get(name, [])], variables, command.input or "Hello\n")


def _serve(words, variables):
    replies = []

    def ask_once(server):
        headers = [("x-api-key", key) for key in server.state.settings.api_keys[:1]]
        with httpx.Client(base_url=server.url, headers=headers, timeout=120) as http:
            replies.append(
                [_tokens_used(http, tag) for tag in http.get("/api/tags").json()["models"]]
            )

    with mock.patch.object(HttpServer, "wait", ask_once):
        _run([*words, *_ON_LOOPBACK], variables)
    [used] = replies
    assert used
    assert all(used)


def _tokens_used(http, tag):
    route, body = {
        "completion": ("completions", {"prompt": "the rider", "max_tokens": 4}),
        "embedding": ("embeddings", {"input": "the rider"}),
        "rerank": ("rerank", {"query": "the rider", "documents": ["the herd"]}),
    }[tag["capabilities"][0]]
    response = http.post(f"/v1/{route}", json=body | {"model": tag["name"]})
    return response.raise_for_status().json()["usage"]["total_tokens"]


def _run(words, variables, typed=""):
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.multiple(sys, argv=["outrider", *words], stdin=io.StringIO(typed)),
        # `--log-format json` wraps standard error, and two such wrappers would log in a loop.
        mock.patch.object(sys, "stderr", sys.stderr),
        mock.patch("signal.signal"),
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as output,
    ):
        try:
            main()
        except SystemExit as ending:
            if ending.code:
                raise AssertionError(f"outrider {' '.join(words)}: {ending.code}") from None
    output.seek(0)
    return output.read()


def curl(command):
    """Runs it. Only HTTP is allowed, so a URL without its scheme, which `check` misses, fails."""
    strict = ["--silent", "--show-error", "--fail-with-body", "--noproxy", "*"]
    words = ["curl", "-q", *strict, "--proto", "=http", "--proto-default", "file", *command.words]
    result = subprocess.run(words, input=command.input, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr + result.stdout


def python(command):
    """A script runs until it has read its arguments. A module must exist."""
    script, *arguments = command.words
    if script == "-m":
        assert importlib.util.find_spec(arguments[0])
        return

    class ParsedError(Exception):
        pass

    def parse_and_stop(parser):
        _, unknown = parser.parse_known_args(arguments)
        assert not unknown, unknown
        raise ParsedError

    path = ROOT / script
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        pytest.raises(ParsedError),
    ):
        runpy.run_path(str(path), run_name="__main__")


def make(command):
    """The targets exist, and the Makefile reads the variables."""
    for word in command.words:
        name, is_variable, _ = word.partition("=")
        if is_variable:
            assert f"$({name})" in (ROOT / "Makefile").read_text(), name
        else:
            assert name in make_targets(), name


def pip(command):
    """It installs this project, with extras that it has."""
    verb, requirement = (word for word in command.words if word != "-e")
    assert verb == "install"
    _require_extras(re.fullmatch(r"\.(?:\[(.*)\])?", requirement)[1])


def docker(command):
    """Its files, build arguments and service exist, and the container's command is run."""
    assert command.words[0] in ("build", "push", "compose")
    _require_files(command.values_of("-f"))
    declared = {rest.partition("=")[0] for name, rest in dockerfile() if name == "ARG"}
    for name, value in (each.split("=") for each in command.values_of("--build-arg")):
        assert name in declared
        _require_extras(value if name == "EXTRAS" else "")
    if command.words[0] == "compose":
        files = [command.folder / name for name in command.values_of("-f") or ["compose.yaml"]]
        required = {name for f in files for name in re.findall(r"\$\{(\w+):\?", f.read_text())}
        assert required <= command.variables.keys()
    if command.words[:3] == ["compose", "run", "--rm"]:
        service, *words = command.words[3:]
        assert service in yaml.safe_load(files[0].read_text())["services"]
        with contextlib.chdir(command.folder.parents[1]):  # where the stand-ins are
            outrider(replace(command, words=words))


def helm(command):
    """The chart has the values that are set."""
    verb, _, chart, *_ = command.words
    assert verb == "install"
    _require_files(command.values_of("--values"))
    values = yaml.safe_load((command.folder / chart / "values.yaml").read_text())
    for setting in command.values_of("--set"):
        reduce(dict.__getitem__, setting.partition("=")[0].split("."), values)


def kubectl(command):
    """Its manifests exist, and its patches are JSON. The rest needs a cluster."""
    _require_files(command.values_of("-f"))
    _require_files(f"{folder}/kustomization.yaml" for folder in command.values_of("-k"))
    for patch in command.values_of("-p"):
        json.loads(patch)


def _require_files(names):
    for name in names:
        assert Path(name).exists(), name


def _require_extras(names):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(names.split(",") if names else ()) <= project["optional-dependencies"].keys()


_CHECKS = {
    each.__name__: each for each in (outrider, curl, python, make, pip, docker, helm, kubectl)
}
