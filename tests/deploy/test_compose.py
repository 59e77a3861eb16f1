"""The Compose files, as Compose reads them. That needs no engine."""

import json
import os

import pytest

from tests.deploy.manifests import COMPOSE_FILES, DEPLOY, ROOT, compose_service
from tests.deploy.rigs import attempt

pytestmark = pytest.mark.deploy_rig

PAIR = {"MODEL": "/models/moe", "DFLASH_MODEL": "/models/head"}


def config(files, **variables):
    flags = [f"--env-file={os.devnull}", *(f"--file={file}" for file in files)]
    return attempt("docker-compose", *flags, "config", "--format=json", env=variables)


def service_of(files, **variables):
    result = config(files, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]["outrider"]


@pytest.mark.parametrize(("files", "variables"), [(COMPOSE_FILES[:1], {}), (COMPOSE_FILES, PAIR)])
def test_compose_reads_the_files_as_the_other_tests_do(files, variables):
    theirs, ours = service_of(files, **variables), compose_service(files, **variables)
    assert theirs["command"] == ours["command"]
    assert {k: v for k, v in theirs["environment"].items() if v is not None} == ours["environment"]
    assert theirs["build"]["context"] == str(ROOT)
    assert (ROOT / theirs["build"]["dockerfile"]).is_file()
    for mount in (each for each in theirs["volumes"] if each["type"] == "bind"):
        assert mount["read_only"]
        assert mount["source"].startswith(str(DEPLOY / "compose"))


def test_a_key_is_passed_on_only_if_it_is_set():
    """The server refuses an empty API key, so an unset one must not reach it."""
    assert service_of(COMPOSE_FILES[:1])["environment"].get("OUTRIDER_API_KEY") is None
    service = service_of(COMPOSE_FILES[:1], OUTRIDER_API_KEY="k")
    assert service["environment"]["OUTRIDER_API_KEY"] == "k"


def test_the_adaptive_file_asks_for_its_head():
    assert "DFlash2 head" in config(COMPOSE_FILES, MODEL="/models/moe").stderr
