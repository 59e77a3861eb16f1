"""Keeps a local Ray cluster on loopback. This is the only file that uses Ray's private names.

Two parts of Ray reach beyond the machine, and have no setting against that. `mock.patch` replaces
them, since it fails if a name has gone, where an assignment would silently do nothing.
"""

import ipaddress
from unittest import mock

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback, on Linux too
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # or replicas would give way to every other process
}
# Only tokenizers and long prompts go there, and Ray would take 30% of the memory.
_OBJECT_STORE_BYTES = 512 << 20


def start_cluster(cpus: int, gpus: int = 0) -> None:
    """Start Ray here. `SETTINGS` must have been in the environment when Ray was imported."""
    import ray

    # With the dashboard and usage statistics off, this process would do nothing but ask the
    # metadata addresses of three clouds where it is. So would a search for TPUs.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level="ERROR",
        )


def confine_replica() -> None:
    """Bind the gRPC port that a Serve replica is about to open to loopback, if its node is."""
    from ray._common.tls_utils import add_port_to_grpc_server as add_port
    from ray.util import get_node_ip_address

    if ipaddress.ip_address(get_node_ip_address()).is_loopback:
        opener = "ray.serve._private.replica.add_port_to_grpc_server"
        mock.patch(opener, lambda server, _address: add_port(server, "localhost:0")).start()
