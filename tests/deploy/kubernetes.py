"""The manifests as kustomize builds them, and a real API server to apply them to."""

import contextlib
import secrets

import httpx
import yaml

from tests.deploy.tools import Daemon, certificate, free_port, new_host, output, poll, tool


def build(folder):
    """By kind and name."""
    text = output(tool("kustomize"), "build", folder)
    return {(found["kind"], found["metadata"]["name"]): found for found in yaml.safe_load_all(text)}


@contextlib.contextmanager
def api_server(folder):
    """Yields a kubectl command for it. There is no node, so it checks and stores pods, but runs none."""
    host, port, token = new_host(), free_port(), secrets.token_hex()
    store, peers = (f"http://{new_host()}:{free_port()}" for _ in range(2))
    pem = certificate(folder, host)
    (folder / "tokens").write_text(f"{token},tests,tests,system:masters\n")
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peers}
    kube = {
        "etcd-servers": store,
        "bind-address": host,
        "secure-port": port,
        "tls-cert-file": pem,
        "tls-private-key-file": f"{pem}.key",
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://attnd.test",
        "service-account-key-file": pem,
        "service-account-signing-key-file": f"{pem}.key",
        "service-cluster-ip-range": "192.0.2.0/24",
        "advertise-address": host,
        "endpoint-reconciler-type": "none",  # which lets it stay on loopback
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default one
    }
    url = f"https://{host}:{port}"
    with (
        Daemon(tool("etcd"), *(f"--{name}={value}" for name, value in etcd.items())),
        Daemon(tool("kube-apiserver"), *(f"--{name}={value}" for name, value in kube.items())) as server,
        httpx.Client(verify=False, trust_env=False, headers={"authorization": f"Bearer {token}"}) as http,
    ):
        poll(lambda: server.answers(http, f"{url}/readyz"))
        config = {
            "clusters": [{"name": "tests", "cluster": {"server": url, "certificate-authority": str(pem)}}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
            "current-context": "tests",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        yield (
            tool("kubectl"),
            f"--kubeconfig={folder}/kubeconfig",
            f"--cache-dir={folder}/cache",
            "--warnings-as-errors",
        )
