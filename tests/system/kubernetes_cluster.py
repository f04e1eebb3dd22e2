"""A real control plane for kubernetes.py: etcd, the API server, the controllers and the scheduler."""

import json
import os
import secrets
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "debug"
TOOLS = ROOT / "target/kubernetes"
PACKAGES = ["kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16"]
# It is on a file system that only this test sees, and which goes with it.
SCRATCH = Path("/run/test")
SERVER = "https://127.0.0.1:6443"
# That of nodes is left out, since no kubelet renews a lease. A case taints a lost node as it would.
CONTROLLERS = "job,deployment,replicaset,daemonset,persistentvolume-binder,taint-eviction-controller"
TIME_LIMIT = 145
# Waits end before the limit, so that the logs can still be shown.
DEADLINE = time.monotonic() + TIME_LIMIT - 5

Json = dict[str, Any]


def run(*words: Any, text: str | None = None) -> str:
    done = subprocess.run([str(word) for word in words], input=text, capture_output=True, text=True, timeout=60)
    if done.returncode != 0:
        raise RuntimeError(f"{words} failed: {done.stderr}")
    return done.stdout


def eventually(what: str, find: Callable[[], Any]) -> Any:
    while not (found := find()):
        assert time.monotonic() < DEADLINE, f"waited in vain for {what}"
        time.sleep(0.5)
    return found


def isolate() -> None:
    """Starts the test again as the first process of new namespaces, so that all it has started ends with it."""
    if os.getpid() != 1:
        if not (TOOLS / "bin/kubectl").exists():
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(TOOLS)]
            subprocess.run([*create, "--override-channels", "--channel", "conda-forge", *PACKAGES], check=True)
        # `unshare` ignores SIGTERM, so a kill must follow it.
        limit = ["timeout", "--foreground", "--kill-after=1", str(TIME_LIMIT)]
        unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        os.execvp("timeout", [*limit, *unshare, sys.executable, *sys.argv])
    os.umask(0o022)
    run("mount", "-t", "tmpfs", "none", "/run")
    SCRATCH.mkdir()
    # No proxy, and no other cluster's configuration.
    path = f"{TOOLS}/bin:{os.environ['PATH']}"
    os.environ.clear()
    os.environ.update(PATH=path, HOME=str(SCRATCH), TMPDIR=str(SCRATCH), KUBECONFIG=str(SCRATCH / "kubeconfig"))
    network = """link set lo up
        link add name switch type bridge
        address add 10.77.0.1/16 dev switch
        address add fd77::1/64 dev switch nodad
        link set switch address 02:00:00:00:00:01 up"""
    run("ip", "-batch", "-", text=network)


class Cluster:
    def __init__(self) -> None:
        self.token = secrets.token_hex(16)
        self.servers: dict[str, subprocess.Popen[bytes]] = {}
        key, certificate, users = SCRATCH / "key.pem", SCRATCH / "certificate.pem", SCRATCH / "users.csv"
        request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        run("openssl", *request.split(), "-keyout", key, "-out", certificate)
        self.tls = ssl.create_default_context(cafile=certificate)
        users.write_text(f"{self.token},admin,admin,system:masters\n")
        config = {
            "clusters": [{"name": "test", "cluster": {"server": SERVER, "certificate-authority": str(certificate)}}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        kubeconfig = Path(os.environ["KUBECONFIG"])
        kubeconfig.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **config}))

        self.start("etcd", f"--data-dir={SCRATCH}/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=10.77.0.1",
            "--service-cluster-ip-range=10.78.0.0/24",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--token-auth-file={users}",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            # This keeps each case's pods on its own nodes.
            "--enable-admission-plugins=PodNodeSelector",
            # Each of these needs a controller that does not run here.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        eventually("the API server", self.is_ready)
        client = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0", "--kube-api-qps=200"]
        self.start("kube-controller-manager", *client, f"--controllers={CONTROLLERS}")
        self.start("kube-scheduler", *client)

    def start(self, name: str, *flags: str) -> None:
        with open(SCRATCH / f"{name}.log", "w") as log:
            self.servers[name] = subprocess.Popen([name, *flags], stdout=log, stderr=log)

    def is_ready(self) -> bool:
        try:
            return self.send("GET", "/readyz") == b"ok"
        except OSError:
            return False

    def send(self, method: str, path: str, body: Json | None = None) -> bytes:
        for name, server in self.servers.items():
            assert server.poll() is None, f"{name} has ended: {(SCRATCH / f'{name}.log').read_text()[-2000:]}"
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(SERVER + path, data, headers, method=method)
        with urllib.request.urlopen(request, timeout=30, context=self.tls) as reply:
            return reply.read()

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        return json.loads(self.send(method, path, body))


def parse(manifest: str) -> list[Json]:
    """Reads YAML of any kind, without the server."""
    template = "jsonpath={@}{'\\n'}"
    lines = run("kubectl", "patch", "--local", "--type=merge", "--patch={}", "-f", "-", "-o", template, text=manifest)
    return [json.loads(line) for line in lines.splitlines()]
