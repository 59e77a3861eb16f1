"""A real API server on loopback. It checks and stores objects, and runs no controller or pod."""

import contextlib
import json
import os
import secrets

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.deploy.rigs import attempt, daemon, free_ports, output_of
from tests.support.running import wait_until


class Cluster:
    """A test cluster. Its clients get only its own settings, so they cannot reach the user's."""

    def __init__(self, folder):
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self.environment["KUBECONFIG"] = str(folder / "kubeconfig")

    def attempt(self, *arguments, **options):
        return attempt("kubectl", *arguments, env=self.environment, **options)

    def kubectl(self, *arguments, **options):
        return output_of("kubectl", *arguments, env=self.environment, **options)

    def helm(self, *arguments):
        return output_of("helm", *arguments, env=self.environment)

    def stored(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))


@contextlib.contextmanager
def running_cluster(folder):
    etcd_port, peer_port, port = free_ports(3)
    etcd, peer = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    _write_credentials(folder, port)
    with (
        daemon(
            "etcd",
            folder,
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        ),
        daemon(
            "kube-apiserver",
            folder,
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # which would refuse that address
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.0.0.0/24",
            service_account_issuer="outrider-tests",
            service_account_key_file=folder / "accounts.pem",
            service_account_signing_key_file=folder / "accounts.pem",
        ) as server,
    ):
        cluster = Cluster(folder)

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return cluster.attempt("get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, seconds=120)
        yield cluster


def _write_credentials(folder, port):
    key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "accounts.pem").write_bytes(key)
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    address = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "rig", "cluster": address}],
        "users": [{"name": "rig", "user": {"token": token}}],
        "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
        "current-context": "rig",
    }
    (folder / "kubeconfig").touch(mode=0o600)
    (folder / "kubeconfig").write_text(yaml.safe_dump(config))
