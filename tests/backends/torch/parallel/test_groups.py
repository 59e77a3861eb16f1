"""How a group starts, refuses to start, and ends."""

import contextlib
import gc
import itertools
import os
import signal
import socket
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from outrider import ConfigError, EngineError
from outrider.api.config import Config
from outrider.backends.step import Segment, StepInput
from outrider.backends.torch.backend import TorchPlatform
from outrider.backends.torch.model_runner import TorchPass
from outrider.backends.torch.parallel import collectives, joining, links
from outrider.loading.plan import plan_load
from tests.backends.torch.parallel.rig import (
    ON_CPU,
    completions_of,
    following,
    group_of,
    replies_of,
)
from tests.support.checkpoints import edit_json
from tests.support.running import loaded, serving

pytestmark = pytest.mark.torch_backend


def is_a_follower():
    return threading.current_thread().name.startswith("ThreadPoolExecutor")


def assert_refused(path, message, ranks=2, **last):
    with following(path, ranks, last, speculation="off") as (settings, followers):
        with pytest.raises((ConfigError, EngineError), match=message), loaded(path, **settings):
            pass
        for follower in followers:
            with pytest.raises((ConfigError, EngineError), match=message):
                follower.result()


def test_other_weights_are_refused(target, draft):
    message = r"differ in the target's weights: rank 0 has \w+, and rank 2 has"
    assert_refused(target, message, ranks=3, model=str(draft))


def test_another_config_is_refused(target, own_copy):
    edit_json(own_copy / "config.json", rms_norm_eps=0.01)
    assert_refused(target, "differ in the target's config", model=str(own_copy))


def test_another_setting_is_refused(target):
    assert_refused(target, "differ in --dtype: .* rank 1 has bfloat16", dtype="bfloat16")


def test_another_version_is_refused(target, monkeypatch):
    monkeypatch.setattr(joining, "version", lambda _: "2.0" if is_a_follower() else "1.0")
    assert_refused(target, "differ in Outrider's version: rank 0 has 1.0, and rank 1 has 2.0")


def test_a_repeated_node_rank_is_refused(target):
    assert_refused(target, "two processes are rank 1", ranks=3, node_rank=1)


@pytest.mark.parametrize("leader_captures", [True, False])
def test_ranks_that_disagree_about_graphs_are_refused(target, monkeypatch, leader_captures):
    monkeypatch.setattr(collectives, "_is_captured", lambda _: is_a_follower() != leader_captures)
    assert_refused(target, "rank 1 is out of step; try --enforce-eager")


def test_a_followers_error_reaches_the_leader(target, tmp_path):
    with following(target, 2, {"model": str(tmp_path / "gone")}) as (settings, _):
        expected = pytest.raises(EngineError, match=r"rank 1 failed: model .*gone' not found")
        with expected, loaded(target, **settings):
            pass


def test_a_rank_that_never_joins_is_named(target, monkeypatch):
    monkeypatch.setattr(joining, "JOIN_SECONDS", 0)
    monkeypatch.setattr(joining, "start_children", lambda *_: {})
    expected = pytest.raises(ConfigError, match="rank 1 has not joined")
    with expected, loaded(target, **ON_CPU, tensor_parallel_size=2):
        pass


def test_a_copy_elsewhere_may_join_after_a_probe_of_the_port(target, own_copy, monkeypatch):
    admit = joining.admit

    def probed(config, listener, *others):
        with socket.create_connection(listener.getsockname()) as probe:
            probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
        admit(config, listener, *others)

    monkeypatch.setattr(joining, "admit", probed)
    assert replies_of(target, 2, last={"model": str(own_copy)}) == replies_of(target, 1)


def admit_after(*hellos):
    """Have rank 0 of two meet these hellos in turn, and return the ranks that it has admitted."""
    config, own = Config(model="m", **ON_CPU, tensor_parallel_size=2), links.Links(0)
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        stack.callback(own.end)
        for rank, changes in hellos:
            settings = {} if changes is None else joining._settings(config) | changes
            peer = stack.enter_context(socket.create_connection(listener.getsockname()))
            peer.sendall(links.encode({"rank": rank, "settings": settings}))
        joining.admit(config, listener, own, {})
        return list(own.peers)


def test_a_rank_out_of_range_is_ignored_unless_it_expects_another_size():
    assert admit_after((7, None), (0, {}), (-1, {}), (2, {}), (1, {})) == [1]
    with pytest.raises(ConfigError, match=r"differ in --tensor-parallel-size: .* rank 3 has 4"):
        admit_after((3, {"--tensor-parallel-size": 4}), (1, {}))


@pytest.mark.parametrize(("limit", "is_late"), [("_HELLO_SECONDS", False), ("JOIN_SECONDS", True)])
def test_a_hello_that_drips_has_one_deadline(monkeypatch, limit, is_late):
    """Each look at the clock takes a second, so a hello with a long value never ends in time."""
    monkeypatch.setattr(joining, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr(joining, "_HELLO_SECONDS", 10_000)
    monkeypatch.setattr(joining, "JOIN_SECONDS", 10_000)
    monkeypatch.setattr(joining, limit, 1000)
    late = pytest.raises(ConfigError, match="rank 1 has not joined")
    with late if is_late else contextlib.nullcontext():
        assert admit_after((1, {"--dtype": "x" * 2000}), (1, {})) == [1]


def test_the_rank_with_the_least_memory_sizes_the_cache(target, monkeypatch):
    monkeypatch.setattr(TorchPlatform, "device_memory", lambda _: 1000 if is_a_follower() else 1e12)
    with following(target, 2) as (settings, _):
        with pytest.raises(ConfigError, match="but 1 kB is available"):
            plan_load(Config(model=str(target), **settings))
        gc.collect()  # The follower ends with the platform.


@pytest.mark.parametrize("where", ["queue_with", "wait"])
def test_a_step_that_stands_still_fails_its_requests(target, monkeypatch, where):
    work, released = getattr(TorchPass, where), threading.Event()

    def hanging(*arguments):
        return released.wait() if is_a_follower() else work(*arguments)

    monkeypatch.setattr(TorchPass, where, hanging)
    monkeypatch.setattr(links, "STALLED_SECONDS", 0.5)
    with following(target, 2, speculation="off") as (settings, [follower]):
        with serving(target, **settings) as service:
            try:
                with pytest.raises(EngineError, match="a rank hangs: a step has stood still"):
                    completions_of(service)
            finally:
                released.set()
            assert not service.loop.alive
        with pytest.raises(EngineError, match="a rank hangs"):
            follower.result()


def test_a_gather_that_is_aborted_during_the_wait_gives_no_result(target, monkeypatch):
    with following(target, 2, speculation="off") as (own, _), loaded(target, **own) as model:
        group, runner = model.backend.group, model.runner
        runner.queue(StepInput([Segment([1], 0, [0], 1)]))
        assert group.links.last_progress is None  # or a pass that is dropped would be a stall

        def aborted(_):
            if not is_a_follower():
                assert group.links.last_progress is not None
                group.links.end("rank 1 has died")

        monkeypatch.setattr(TorchPass, "wait", aborted)
        with pytest.raises(EngineError, match="rank 1 has died"):
            runner.wait()


def test_an_idle_group_outlasts_every_limit(target, monkeypatch):
    monkeypatch.setattr(links, "HEARTBEAT_SECONDS", 0.05)
    with group_of(target, 2, speculation="off") as service:
        completions_of(service)
        with monkeypatch.context() as patch:
            patch.setattr(links, "STALLED_SECONDS", 0)
            patch.setattr(links, "SILENT_SECONDS", 2)
            time.sleep(2.5)
        completions_of(service)


def test_one_machine_starts_its_ranks_on_loopback_and_ends_a_frozen_one(target, monkeypatch):
    monkeypatch.setattr(joining, "_EXIT_SECONDS", 0)
    before = {each.laddr for each in psutil.Process().net_connections()}
    with serving(target, **ON_CPU, tensor_parallel_size=2, speculation="off") as service:
        tokens = [each.token_ids for each in completions_of(service)]
        assert tokens == [token_ids for _, token_ids, *_ in replies_of(target, 1)]
        [child] = service.model.backend.group.children.values()
        for process in psutil.Process(), psutil.Process(child.pid):
            own = [each for each in process.net_connections() if each.laddr not in before]
            assert psutil.CONN_LISTEN in {each.status for each in own}
            assert {each.laddr.ip.removeprefix("::ffff:") for each in own} == {"127.0.0.1"}

        os.kill(child.pid, signal.SIGSTOP)
        monkeypatch.setattr(links, "SILENT_SECONDS", 1.5)
        with pytest.raises(EngineError, match="rank 1 has not answered"):
            completions_of(service)
    assert child.returncode == -signal.SIGKILL
