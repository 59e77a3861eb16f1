"""Ray's private names that keep a cluster on loopback are still there, and still called."""

import inspect
from unittest import mock

import pytest

from outrider.cluster import loopback

pytestmark = pytest.mark.cluster


def test_ray_starts_without_its_dashboard_process(monkeypatch):
    from ray._private.node import Node

    real, seen = Node.start_api_server, []
    monkeypatch.setattr("ray.init", lambda *_, **__: seen.append(Node.start_api_server is real))
    loopback.start_cluster(1)
    assert seen == [False]
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)


@pytest.mark.parametrize(("node", "bound"), [("127.0.0.1", "localhost:0"), ("10.0.0.1", "[::]:0")])
def test_a_replica_binds_to_loopback_if_its_node_does(monkeypatch, node, bound):
    from ray.serve._private import replica

    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: node)
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    loopback.confine_replica()
    replica.add_port_to_grpc_server(server := mock.Mock(), "[::]:0")
    server.add_insecure_port.assert_called_once_with(bound)
