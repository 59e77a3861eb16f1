"""Every manifest and the chart, before a real API server with the projects' own schemas."""

import os
from pathlib import Path

import pytest
import yaml

from tests.deploy.cluster import running_cluster
from tests.deploy.manifests import (
    CHART,
    DEPLOY,
    EVERY_OPTION,
    GPU_VALUES,
    aibrix_on_gpus,
    documents,
    one,
    parsed,
)
from tests.support.running import wait_until

pytestmark = pytest.mark.deploy_rig

STRICTLY = ["apply", "--validate=strict", "--warnings-as-errors"]
SCHEMAS = [
    "llmaz.io_openmodels.yaml",
    "inference.llmaz.io_backendruntimes.yaml",
    "inference.llmaz.io_playgrounds.yaml",
    "autoscaling.aibrix.ai_podautoscalers.yaml",
    "monitoring.coreos.com_servicemonitors.yaml",
    "inference.networking.k8s.io_inferencepools.yaml",
    "ray.io_rayservices.yaml",
    "leaderworkerset.x-k8s.io_leaderworkersets.yaml",
]


def schema_files():
    if not (folder := os.environ.get("CRDS")):
        pytest.fail("CRDS must name a folder of CRDs: see docs/contributing.md", pytrace=False)
    found = {name: next(Path(folder).rglob(name), None) for name in SCHEMAS}
    if missing := [name for name, file in found.items() if not file]:
        pytest.fail(f"{folder} lacks {', '.join(missing)}: see docs/contributing.md", pytrace=False)
    return found.values()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    files = schema_files()
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.kubectl("create", *(f"--filename={file}" for file in files))
        # By itself, kubectl's wait fails on a CRD so new that it has no conditions yet.
        established = ["wait", "--for=condition=Established", "crd", "--all"]
        wait_until(lambda: cluster.attempt(*established).returncode == 0, seconds=120)
        # A Deployment whose pods would break this standard gets a warning, which is an error here.
        label = "pod-security.kubernetes.io/warn=restricted"
        cluster.kubectl("label", "namespace", "default", label)
        yield cluster


def test_llmazs_schemas_add_no_config_name(cluster):
    cluster.kubectl(*STRICTLY, "--filename", DEPLOY / "llmaz")
    stored = cluster.stored("playground", "smollm2")["spec"]
    assert "configName" not in stored["backendRuntimeConfig"]
    assert [claim["role"] for claim in stored["modelClaims"]["models"]] == ["main", "draft"]


def test_the_aibrix_manifests_are_accepted(cluster):
    assert cluster.kubectl(*STRICTLY, "--kustomize", DEPLOY / "aibrix").count("created") == 4


def test_the_gpu_variants_are_accepted(cluster):
    overlay = cluster.kubectl("kustomize", DEPLOY / "aibrix-gpu")
    assert {o["kind"]: o for o in parsed(overlay)} == {o["kind"]: o for o in aibrix_on_gpus()}
    for text in (overlay, cluster.helm("template", "on-gpus", CHART, "--values", GPU_VALUES)):
        cluster.kubectl(*STRICTLY, "--dry-run=server", "--filename=-", input=text)


def test_the_kuberay_manifests_are_accepted(cluster):
    assert "rayservice" in cluster.kubectl(*STRICTLY, "--filename", DEPLOY / "kuberay")


def test_the_leaderworkerset_and_its_pods_are_accepted(cluster):
    assert cluster.kubectl(*STRICTLY, "--filename", DEPLOY / "lws").count("created") == 3
    group = cluster.stored("leaderworkerset", "outrider-parallel")["spec"]["leaderWorkerTemplate"]
    for role in ("leader", "worker"):  # Pod security does not look inside a custom resource.
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": role}}
        text = yaml.safe_dump(pod | {"template": group[f"{role}Template"]})
        cluster.kubectl(*STRICTLY, "--dry-run=server", "--filename=-", input=text)


@pytest.mark.parametrize(("flags", "count"), [([], 2), (["--values", EVERY_OPTION], 7)])
def test_the_rendered_chart_is_accepted(cluster, flags, count):
    text = cluster.helm("template", f"of-{count}", CHART, *flags)
    assert cluster.kubectl(*STRICTLY, "--filename=-", input=text).count("created") == count


def test_a_new_token_replaces_the_pods_and_nothing_else_does(cluster):
    def generation(token):
        flags = ["--values", EVERY_OPTION, "--set", f"hfToken.value={token}"]
        assert token not in cluster.helm("upgrade", "--install", "live", CHART, *flags)
        return cluster.stored("deployment", "live-outrider")["metadata"]["generation"]

    assert [generation(token) for token in ("token-1", "token-1", "token-2")] == [1, 1, 2]


def test_the_rig_refuses_a_misspelt_field_and_a_careless_pod(cluster):
    playground = one(documents("llmaz"), "Playground")
    playground["spec"]["backendRuntimeConfig"]["backend"] = "outrider"
    deployment = one(documents("aibrix"), "Deployment")
    del deployment["spec"]["template"]["spec"]["securityContext"]
    for wrong, reason in ((playground, "unknown field"), (deployment, "PodSecurity")):
        text = yaml.safe_dump(wrong)
        result = cluster.attempt(*STRICTLY, "--dry-run=server", "--filename=-", input=text)
        assert (result.returncode, reason in result.stderr) == (1, True)
