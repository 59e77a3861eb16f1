"""The manifests agree with each other, and with what the server makes of their arguments."""

import json
import re
import subprocess
import tomllib

import jsonschema
import pytest
import yaml

from tests.deploy.agreement import GPU, check_container, check_workload, selects
from tests.deploy.containers import settings_of
from tests.deploy.manifests import (
    CHART,
    COMPOSE_FILES,
    DEPLOY,
    GPU_VALUES,
    PARALLEL_FILES,
    ROOT,
    aibrix_on_gpus,
    compose_container,
    compose_service,
    dockerfile,
    documents,
    llmaz_container,
    lws_container,
    one,
    playground_claims,
    pod_of,
)

LLMAZ_GRACE_SECONDS = 130
RANKS = "tensor-parallel-size", "nnodes", "node-rank", "master-addr"
NAME, PORT = "model.aibrix.ai/name", "model.aibrix.ai/port"


def test_every_image_is_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    files = [*DEPLOY.rglob("*.yaml"), DEPLOY / "Dockerfile", *ROOT.glob("docs/guides/*.md")]
    tags = {
        tag for file in files for tag in re.findall(r"outrider:(\d+\.[\d.]*\d)", file.read_text())
    }
    tags.add(one(documents("llmaz"), "BackendRuntime")["spec"]["version"])
    tags.add(yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"])
    tags.add(yaml.safe_load(GPU_VALUES.read_text())["image"]["tag"].removesuffix("-gpu"))
    assert tags == {version}


def test_the_build_context_is_what_the_dockerfile_copies():
    copied = {path for name, rest in dockerfile() if name == "COPY" for path in rest.split()[:-1]}
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


@pytest.mark.parametrize("extras", ["", "ray", "gpu", "ray,gpu"])
def test_only_the_gpu_image_gets_what_triton_builds_with(extras):
    steps = dockerfile()
    [step] = [rest for name, rest in steps if name == "RUN" and "gcc" in rest]
    assert steps.index(["ARG", 'EXTRAS=""']) < steps.index(["RUN", step])
    only_said = re.sub(r"\b(apt-get|rm) ", "echo ", step)
    said = subprocess.check_output(["/bin/sh", "-c", only_said], env={"EXTRAS": extras}, text=True)
    assert ({"gcc", "libc6-dev", "python3-dev"} <= set(said.split())) == ("gpu" in extras)


def test_the_image_keeps_tritons_kernels_in_the_cache_and_takes_no_gpu_unasked():
    pairs = " ".join(rest for name, rest in dockerfile() if name == "ENV").split()
    variables = dict(pair.split("=") for pair in pairs)
    assert variables["TRITON_CACHE_DIR"].startswith("/cache/")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables


def test_the_charts_gpu_values_fit_its_schema():
    values = yaml.safe_load(GPU_VALUES.read_text())
    jsonschema.validate(values, json.loads((CHART / "values.schema.json").read_text()))
    assert (values["device"], values["resources"]["limits"][GPU]) == ("cuda", 1)


def test_the_aibrix_overlay_serves_the_same_pair_on_a_gpu():
    objects = aibrix_on_gpus()
    settings = settings_of(pod_of(objects)["spec"]["containers"][0])
    check_workload(objects, settings)
    assert (settings["device"], settings["draft"]) == ("cuda", "facebook/opt-125m")
    [source] = one(objects, "PodAutoscaler")["spec"]["metricsSources"]
    assert int(source["targetValue"]) < settings["max-running-requests"]


def test_the_playground_gets_our_runtime_and_names_no_config():
    objects = documents("llmaz")
    name = one(objects, "BackendRuntime")["metadata"]["name"]
    assert one(objects, "Playground")["spec"]["backendRuntimeConfig"] == {"backendName": name}
    # llmaz's webhook demands this, and its schemas do not.
    assert all(re.fullmatch(r"[a-z0-9-]{1,63}", each["metadata"]["name"]) for each in objects)


@pytest.mark.parametrize("roles", [["main"], ["draft", "main"]], ids=" and ".join)
def test_the_runtime_fits_the_pod_that_llmaz_builds(roles):
    claims = {claim["role"]: claim for claim in playground_claims()}
    container = llmaz_container([claims[role] for role in roles])
    settings = settings_of(container)
    check_container(container, settings, LLMAZ_GRACE_SECONDS)
    assert settings["served-model-name"] == [claims["main"]["name"]]
    assert settings["model"] == "/workspace/models/SmolLM2-1.7B-Instruct-Q8_0.gguf"
    draft = "/workspace/models/SmolLM2-135M-Instruct-Q8_0.gguf" if "draft" in roles else None
    assert settings["draft"] == draft


def test_aibrix_finds_one_name_and_one_port_everywhere():
    objects = documents("aibrix")
    deployment, service, pod = one(objects, "Deployment"), one(objects, "Service"), pod_of(objects)
    scaler = one(objects, "PodAutoscaler")["spec"]
    settings = settings_of(pod["spec"]["containers"][0])
    check_workload(objects, settings)
    assert (settings["draft"], settings["max-draft-tokens"]) == ("facebook/opt-125m", 5)

    names = {each["metadata"]["labels"][NAME] for each in (deployment, service, pod)}
    assert names == {service["metadata"]["name"]} == set(settings["served-model-name"])
    assert {
        deployment["metadata"]["labels"][PORT],
        pod["metadata"]["labels"][PORT],
        pod["metadata"]["labels"]["model.aibrix.ai/metric-port"],
        service["metadata"]["annotations"]["prometheus.io/port"],
        str(service["spec"]["ports"][0]["port"]),
        scaler["metricsSources"][0]["port"],
    } == {str(settings["port"])}
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert "replicas" not in deployment["spec"]


def test_the_aibrix_pod_keeps_its_token_secret_and_its_downloads():
    objects = documents("aibrix")
    pod = pod_of(objects)
    [token] = pod["spec"]["containers"][0]["env"]
    assert (token["name"], list(token["valueFrom"])) == ("HF_TOKEN", ["secretKeyRef"])
    claim = one(objects, "PersistentVolumeClaim")["metadata"]["name"]
    assert pod["spec"]["volumes"][0]["persistentVolumeClaim"] == {"claimName": claim}
    [[beside]] = pod["spec"]["affinity"]["podAffinity"].values()
    assert selects(beside["labelSelector"]["matchLabels"], pod)  # or the first pod never starts
    files = {path.name for path in (DEPLOY / "aibrix").iterdir()} - {"kustomization.yaml"}
    assert set(one(objects, "Kustomization")["resources"]) == files


def test_compose_publishes_probes_and_drains_the_server():
    service = compose_service(COMPOSE_FILES[:1])
    settings = settings_of(compose_container(service))
    assert (settings["host"], settings["draft"]) == ("0.0.0.0", "auto")
    assert service["ports"] == [f"127.0.0.1:8000:{settings['port']}"]
    assert service["healthcheck"]["test"][-1] == f"http://127.0.0.1:{settings['port']}/health"
    assert int(service["stop_grace_period"].removesuffix("s")) > settings["shutdown-timeout"]


def test_composes_adaptive_variables_become_our_settings():
    service = compose_service(COMPOSE_FILES, MODEL="/models/moe", DFLASH_MODEL="/models/head")
    expected = {
        "model": "/models/moe",
        "draft": "/models/head",
        "max-draft-tokens": 7,
        "draft-lengths": "batch",
        "code-mode": "gated",
        "min-survival": 0.3,
        "explore-every": 4,
        "length-file": "/control/length",
        "cut-file": "/control/cut",
    }
    settings = settings_of(compose_container(service))
    assert {name: settings[name] for name in expected} == expected
    assert service["volumes"] == ["cache:/cache", "./models:/models:ro", "./control:/control:ro"]
    assert {path.name for path in (DEPLOY / "compose/control").iterdir()} == {"length", "cut"}


def test_compose_gives_each_machine_its_rank_and_keeps_http_on_loopback():
    pair = {"MODEL": "/models/moe", "DFLASH_MODEL": "/models/head"}
    service = compose_service(PARALLEL_FILES, **pair, MASTER_ADDR="node-0", NODE_RANK="2")
    settings = settings_of(compose_container(service))
    assert [settings[name] for name in RANKS] == [4, 4, 2, "node-0"]
    assert (settings["host"], settings["draft"]) == ("127.0.0.1", "/models/head")


def test_the_leaderworkerset_ranks_its_pods_and_exposes_only_the_leaders_http():
    objects = documents("lws")
    group = one(objects, "LeaderWorkerSet")["spec"]["leaderWorkerTemplate"]
    pods = group["leaderTemplate"], group["workerTemplate"]
    leader, worker = lws_container("leader", 0), lws_container("worker", 3)
    settings, following = settings_of(leader), settings_of(worker)
    check_container(leader, settings, pods[0]["spec"]["terminationGracePeriodSeconds"])
    assert [settings[name] for name in RANKS] == [4, 4, 0, "a-0.a.b"]
    assert following == settings | {"node-rank": 3}
    assert worker["resources"]["limits"][GPU] * group["size"] == settings["tensor-parallel-size"]
    assert not [key for key in worker if key.endswith("Probe")]
    assert int(worker["lifecycle"]["preStop"]["exec"]["command"][1]) > settings["shutdown-timeout"]

    selector, policy = one(objects, "Service")["spec"]["selector"], one(objects, "NetworkPolicy")
    assert [selects(selector, pod) for pod in pods] == [True, False]
    within, from_anywhere = policy["spec"]["ingress"]
    for each in (policy["spec"], *within["from"]):
        assert all(selects(each["podSelector"]["matchLabels"], pod) for pod in pods)
    assert from_anywhere == {"ports": [{"port": settings["port"]}]}
