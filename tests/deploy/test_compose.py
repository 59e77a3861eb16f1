"""The Compose files, as Compose reads them. That needs no engine."""

import json
import os

import pytest

from tests.deploy.manifests import COMPOSE_FILES, DEPLOY, PARALLEL_FILES, ROOT, compose_service
from tests.deploy.rigs import attempt

pytestmark = pytest.mark.deploy_rig

PAIR = {"MODEL": "/models/moe", "DFLASH_MODEL": "/models/head"}
NODE = PAIR | {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": "2"}


def config(files, **variables):
    flags = [f"--env-file={os.devnull}", *(f"--file={file}" for file in files)]
    return attempt("docker-compose", *flags, "config", "--format=json", env=variables)


def service_of(files, **variables):
    result = config(files, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]["outrider"]


@pytest.mark.parametrize(
    ("files", "variables"), [(COMPOSE_FILES[:1], {}), (COMPOSE_FILES, PAIR), (PARALLEL_FILES, NODE)]
)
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


def test_a_follower_is_on_the_hosts_network_and_healthy_without_http():
    service = service_of(PARALLEL_FILES, **NODE)
    assert (service["network_mode"], service.get("ports")) == ("host", None)
    assert service["build"]["args"] == {"EXTRAS": "gpu"}
    # With no PATH there is no curl, so only a check that needs none can pass.
    for rank, is_healthy in ("2", True), ("0", False):
        check = service_of(PARALLEL_FILES, **NODE | {"NODE_RANK": rank})["healthcheck"]["test"][1]
        assert (
            attempt("/bin/sh", "-c", check, env={"PATH": "/none"}).returncode == 0
        ) == is_healthy


def test_the_adaptive_file_asks_for_its_head():
    assert "DFlash2 head" in config(COMPOSE_FILES, MODEL="/models/moe").stderr
