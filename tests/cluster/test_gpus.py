"""What replicas ask Ray for. No cluster is started."""

from unittest import mock

import pytest

from outrider import ConfigError
from outrider.api.config import Config
from outrider.server.settings import ServerSettings

pytestmark = pytest.mark.cluster


@pytest.fixture
def hosting(monkeypatch):
    """With one GPU on the machine and on the cluster, and a Ray that runs tasks in place."""
    from outrider.cluster import hosting

    ray = mock.Mock(get=lambda result: result, cluster_resources=lambda: {"GPU": 1.0})
    ray.remote.return_value = lambda task: mock.Mock(remote=task)
    ray.nodes.return_value = [{"Resources": {"CPU": 4.0}, "Alive": True}]
    monkeypatch.setattr(hosting, "ray", ray)
    monkeypatch.setattr(hosting, "gpus_on_offer", lambda _: 1)
    for name in ("loopback", "plan_load", "load_planned"):
        monkeypatch.setattr(hosting, name, mock.Mock())
    return hosting


@pytest.mark.parametrize(
    ("settings", "backend", "gpus"),
    [
        ({}, "cpu", 0),
        ({"device": "cuda"}, "torch", 1),
        ({"backend": "torch"}, "torch", 1),
        ({"backend": "torch", "device": "cpu"}, "torch", 0),
    ],
)
def test_a_replica_uses_a_gpu_only_if_it_reserves_one(monkeypatch, settings, backend, gpus):
    from outrider.cluster import deployment

    monkeypatch.setattr(deployment, "serve", serve := mock.Mock())
    deployment.bound_replicas(Config(model="m", threads=2, **settings), ServerSettings(), 1)
    config, _ = serve.deployment().options().bind.call_args.args
    reserved = serve.deployment.call_args_list[0].kwargs["ray_actor_options"]
    assert (config.backend, reserved) == (backend, {"num_cpus": 2, "num_gpus": gpus})


@pytest.mark.parametrize(("device", "address"), [(None, None), ("cuda", None), ("cuda", "auto")])
def test_too_few_gpus_are_refused_before_any_download(hosting, device, address):
    with (
        pytest.raises(ConfigError, match=r"--replicas 2 needs a GPU for each, but .* has 1"),
        hosting.connected(Config(model="m", device=device), 2, address),
    ):
        pass
    assert not hosting.load_planned.called


@pytest.mark.parametrize(("usable", "replicas", "backend"), [(True, 1, "torch"), (False, 2, "cpu")])
def test_the_first_load_settles_the_back_end_for_all(hosting, usable, replicas, backend):
    hosting.plan_load().target.is_on_gpu = usable
    with hosting.connected(Config(model="m", threads=1), replicas, None) as config:
        assert config.backend == backend
    hosting.loopback.start_cluster.assert_called_once_with(replicas, 1)
