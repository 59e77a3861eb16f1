"""The chart, as Helm renders it."""

import base64

import pytest

from tests.deploy.agreement import check_workload, selects
from tests.deploy.containers import settings_of
from tests.deploy.manifests import CHART, EVERY_OPTION, GPU_VALUES, one, parsed, pod_of
from tests.deploy.rigs import attempt, output_of

pytestmark = pytest.mark.deploy_rig


def rendered(*flags):
    return parsed(output_of("helm", "template", "ours", CHART, *flags))


def test_the_defaults_make_a_whole_server():
    output_of("helm", "lint", "--strict", CHART)
    objects = rendered()
    settings = settings_of(pod_of(objects)["spec"]["containers"][0])
    check_workload(objects, settings)
    assert settings["draft"] == "auto"
    assert "affinity" not in pod_of(objects)["spec"]


def test_the_gpu_values_give_each_pod_one():
    objects = rendered("--values", GPU_VALUES, "--set", "runtimeClassName=nvidia")
    pod = pod_of(objects)["spec"]
    settings = settings_of(pod["containers"][0])
    check_workload(objects, settings)
    assert (settings["device"], pod["runtimeClassName"]) == ("cuda", "nvidia")


def test_every_option_reaches_the_server_and_its_neighbours():
    objects = rendered("--values", EVERY_OPTION)
    pod, service = pod_of(objects), one(objects, "Service")
    settings = settings_of(pod["spec"]["containers"][0])
    check_workload(objects, settings)
    expected = {
        "model": "/models/main.gguf",
        "draft": "/models/draft.gguf",
        "served-model-name": ["main"],
        "port": 8123,
        "shutdown-timeout": 300,
        "kv-cache-tokens": 2_000_000,
        "min-survival": 0.25,
        "threads": 1,
    }
    assert {name: settings[name] for name in expected} == expected

    monitor, pool = one(objects, "ServiceMonitor")["spec"], one(objects, "InferencePool")["spec"]
    assert selects(monitor["selector"]["matchLabels"], service)
    assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    assert selects(pool["selector"]["matchLabels"], pod)
    assert pool["targetPorts"] == [{"number": settings["port"]}]
    assert selects(one(objects, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"], pod)


def test_secrets_reach_the_pod_by_reference_only():
    objects = rendered("--values", EVERY_OPTION)
    secret = one(objects, "Secret")
    key, token = sorted(
        (each for each in pod_of(objects)["spec"]["containers"][0]["env"] if "valueFrom" in each),
        key=lambda each: each["name"] == "HF_TOKEN",
    )
    assert key["name"] == "OUTRIDER_API_KEY"
    assert key["valueFrom"]["secretKeyRef"] == {"name": "keys", "key": "first"}
    reference = token["valueFrom"]["secretKeyRef"]
    assert reference["name"] == secret["metadata"]["name"]
    assert base64.b64decode(secret["data"][reference["key"]]) == b"a-test-token"
    assert "a-test-token" not in str(objects)


@pytest.mark.parametrize(("mode", "terms"), [("ReadWriteOnce", 2), ("ReadWriteMany", 1)])
def test_only_a_cache_for_one_node_holds_the_replicas_together(mode, terms):
    objects = rendered("--values", EVERY_OPTION, "--set", f"cache.accessMode={mode}")
    pod, claim = pod_of(objects), one(objects, "PersistentVolumeClaim")
    assert claim["spec"]["accessModes"] == [mode]
    volume = pod["spec"]["volumes"][0]["persistentVolumeClaim"]
    assert volume == {"claimName": claim["metadata"]["name"]}
    [required] = pod["spec"]["affinity"]["podAffinity"].values()
    assert len(required) == terms
    assert all(selects(term["labelSelector"]["matchLabels"], pod) for term in required[1:])


@pytest.mark.parametrize(("given", "replicas"), [("0", 0), ("null", None)])
def test_replicas_may_be_zero_or_left_to_an_autoscaler(given, replicas):
    deployment = one(rendered("--set", f"replicaCount={given}"), "Deployment")
    assert deployment["spec"].get("replicas") == replicas


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("drafter=auto", "drafter"),
        ("model=", "model"),
        ("drain.timeoutSeconds=-1", "timeoutSeconds"),
        ("inferencePool.enabled=true", "endpoint picker's Service"),
        ("apiKey.value=a,apiKey.existingSecret=b", "not both"),
    ],
)
def test_wrong_values_are_refused(values, message):
    result = attempt("helm", "template", "ours", CHART, "--set", values)
    assert (result.returncode, message in result.stderr) == (1, True)
