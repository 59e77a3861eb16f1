"""What must agree between the parts of any Kubernetes workload of ours."""

from tests.deploy.manifests import dockerfile, one, pod_of

# The server may take this long beyond its timeout to tell the replies that it cuts off.
_LAST_WORDS_SECONDS = 3
GPU = "nvidia.com/gpu"


def port_number(container, port):
    return {each["name"]: each["containerPort"] for each in container["ports"]}.get(port, port)


def selects(selector, thing):
    return bool(selector) and selector.items() <= thing["metadata"]["labels"].items()


def check_container(container, settings, grace_seconds):
    assert settings["host"] == "0.0.0.0"
    assert [each["containerPort"] for each in container["ports"]] == [settings["port"]]
    for kind in ("startup", "readiness", "liveness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        assert probe["path"] == "/health"
        assert port_number(container, probe["port"]) == settings["port"]
    [program, delay] = container["lifecycle"]["preStop"]["exec"]["command"]
    assert program == "sleep"
    assert int(delay) + settings["shutdown-timeout"] + _LAST_WORDS_SECONDS <= grace_seconds
    # Without a limit, the server would size itself for the whole node.
    assert {"cpu", "memory"} <= container["resources"]["limits"].keys()


def check_workload(objects, settings):
    deployment, service = one(objects, "Deployment")["spec"], one(objects, "Service")["spec"]
    pod = pod_of(objects)
    [container] = pod["spec"]["containers"]
    check_container(container, settings, pod["spec"]["terminationGracePeriodSeconds"])
    assert selects(deployment["selector"]["matchLabels"], pod)
    assert selects(service["selector"], pod)
    assert [port_number(container, p["targetPort"]) for p in service["ports"]] == [settings["port"]]
    gpus = container["resources"]["limits"].get(GPU, 0)
    assert (gpus, settings["device"]) in ((0, None), (1, "cuda"))
    assert container["image"].endswith("-gpu") == bool(gpus)
    assert not gpus or GPU in [each["key"] for each in pod["spec"]["tolerations"]]
    # Nobody keeps a GPU spare for updates.
    assert deployment["strategy"]["rollingUpdate"]["maxSurge" if gpus else "maxUnavailable"] == 0
    startup = container["startupProbe"]
    startup_seconds = startup["periodSeconds"] * startup["failureThreshold"]
    assert startup_seconds < deployment["progressDeadlineSeconds"]

    user = pod["spec"]["securityContext"]
    assert f"{user['runAsUser']}:{user['runAsGroup']}" == dict(dockerfile())["USER"]
    mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
    assert {"/cache", "/tmp"} <= mounts.keys()
    assert set(mounts.values()) == {volume["name"] for volume in pod["spec"]["volumes"]}
