import sys
from pathlib import Path

import pytest
import yaml

from outrider import ConfigError
from outrider.api.config import Config
from outrider.cluster.arguments import read_arguments
from outrider.cluster.launch import serve_replicas
from outrider.cluster.placement import threads_each
from outrider.loading import plan
from outrider.server.settings import ServerSettings

EXAMPLE = Path(__file__).parents[2] / "deploy/kuberay/rayservice.yaml"
LEAST = {"model": "m", "threads": 2}


def test_arguments_are_fields_and_numbers_may_be_quoted():
    given = {"replicas": "3", "max-model-len": "512", "lookup": "false", "api_keys": ["k"]}
    config, settings, replicas = read_arguments(LEAST | given | {"controls": {"schedule": "1:7"}})
    assert (replicas, config.max_model_len, config.lookup) == (3, 512, False)
    assert (config.controls.schedule, list(settings.api_keys)) == ("1:7", ["k"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (LEAST | {"replica": 2}, "unknown argument 'replica'; did you mean replicas"),
        (LEAST | {"controls": {"shedule": 1}}, "did you mean schedule"),
        (LEAST | {"replicas": 0}, "replicas must be"),
        (LEAST | {"replicas": "two"}, "replicas: "),
        (LEAST | {"port": 80}, "http_options"),
        (LEAST | {"api_keys": "secret"}, "^api_keys: (?!.*secret)"),
        (LEAST | {"threads": 0}, "^threads must be"),
        (LEAST | {"device": "cuda:1"}, "Ray gives each replica its GPU"),
        ({"model": "m"}, "give threads"),
        ({"threads": 1}, "model: Field required"),
    ],
)
def test_bad_arguments_are_refused(args, message):
    with pytest.raises(ConfigError, match=message):
        read_arguments(args)


def test_the_examples_pods_hold_its_replicas():
    spec = yaml.safe_load(EXAMPLE.read_text())["spec"]
    [application] = yaml.safe_load(spec["serveConfigV2"])["applications"]
    config, _, replicas = read_arguments(application["args"])
    [workers] = spec["rayClusterConfig"]["workerGroupSpecs"]
    [container] = workers["template"]["spec"]["containers"]
    assert (workers["replicas"], container["resources"]["limits"]["cpu"]) == (
        replicas,
        config.threads,
    )


@pytest.mark.parametrize(
    ("replicas", "cpus", "threads"),
    [(2, [8], 4), (3, [8], 2), (3, [0, 8, 8], 4), (2, [16, 4], 8), (3, [2], 1), (1, [], 1)],
)
def test_threads_are_the_most_with_which_all_replicas_fit(replicas, cpus, threads):
    assert threads_each(replicas, cpus) == threads


def test_replicas_on_one_machine_divide_its_memory(target, monkeypatch):
    config = Config(model=str(target), max_running_requests=256)
    opened = plan.plan_load(config).target
    monkeypatch.setattr(plan, "available_memory", lambda: 1_000_000_000)
    assert plan.fit_memory(config, opened, None, tenants=2).pages
    with pytest.raises(ConfigError, match="not enough memory"):
        plan.fit_memory(config, opened, None, tenants=4)


def test_without_ray_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install 'outrider\[ray\]'"):
        serve_replicas(Config(model="m"), ServerSettings(port=0), 2, None)
