"""Plays the kubelet, the network and DNS for kubernetes.py. Each pod has its own root, address and processes.

It knows only what the manifests use. A pod that asks for GPUs gets one file that looks like a device. A container
that would be restarted in place fails the case, and probes are asked only until they pass.
"""

import base64
import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from kubernetes_cluster import BUILT, SCRATCH, Cluster, Json, run

IMAGE = "image.invalid/train:1"
IMAGE_VARIABLES = {"PATH": f"/opt/bin:{sys.base_prefix}/bin:/usr/bin"}
SYSTEM = ["/usr", "/bin", "/lib", "/lib64", sys.base_prefix, "/dev/null", "/dev/urandom"]
NUMBERS = itertools.count(2)


def new_address(is_ipv6: bool) -> str:
    number = next(NUMBERS)
    return f"fd77::{number:x}" if is_ipv6 else f"10.77.{number // 256}.{number % 256}"


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


@dataclass
class Pod:
    name: str
    index: int | None
    spec: Json
    labels: Json
    ip: str
    process: subprocess.Popen[bytes]
    log: Path
    is_ready: bool = False
    is_lost: bool = False
    kill_at: float | None = None
    exit_code: int | None = None

    def output(self) -> str:
        return self.log.read_text()

    def terminate(self) -> None:
        """Signals the container's first process, which is the child of `unshare`."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            # Any process may end meanwhile.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if f"\nPPid:\t{self.process.pid}\n" in Path("/proc", pid, "status").read_text():
                    os.kill(int(pid), signal.SIGTERM)


class Kubelet:
    """That of all the nodes of one namespace."""

    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self.cluster = cluster
        self.api = f"/api/v1/namespaces/{namespace}"
        self.directory = SCRATCH / namespace
        self.pods: dict[str, Pod] = {}
        self.node_ips: dict[str, str] = {}
        self.lost_nodes: set[str] = set()
        # Variables that spoil the next pod of an index.
        self.faults: dict[int, dict[str, str]] = {}
        for name in ["etc", "app"]:
            (self.directory / name).mkdir(parents=True)
        (self.directory / "etc/nsswitch.conf").write_text("hosts: files\n")

    def sync(self) -> None:
        for item in self.cluster.call("GET", f"{self.api}/pods")["items"]:
            name, node = item["metadata"]["name"], item["spec"].get("nodeName")
            if node is None or node in self.lost_nodes:
                continue
            if name not in self.pods:
                self.pods[name] = self.start(item)
                self.publish_names()
                self.report(self.pods[name], "Running", {"running": {"startedAt": now()}})
            self.tend(self.pods[name], item["metadata"])

    def tend(self, pod: Pod, metadata: Json) -> None:
        is_deleted = "deletionTimestamp" in metadata
        if pod.exit_code is not None:
            if is_deleted and metadata["deletionGracePeriodSeconds"] > 0:
                self.cluster.call("DELETE", f"{self.api}/pods/{pod.name}?gracePeriodSeconds=0")
        elif (status := pod.process.poll()) is not None:
            assert pod.spec["restartPolicy"] == "Never" or is_deleted, f"{pod.name} has crashed"
            code = status if status >= 0 else 128 - status
            pod.is_ready, pod.exit_code = False, code
            self.publish_names()
            self.report(pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code, "finishedAt": now()}})
        elif is_deleted and pod.kill_at is None:
            pod.kill_at = time.monotonic() + metadata["deletionGracePeriodSeconds"]
            pod.terminate()
        elif pod.kill_at is not None and time.monotonic() > pod.kill_at:
            pod.process.kill()
        elif not pod.is_ready and passes_probes(pod):
            pod.is_ready = True
            self.publish_names()
            self.report(pod, "Running", {"running": {"startedAt": now()}})

    def report(self, pod: Pod, phase: str, state: Json) -> None:
        container = {"name": pod.spec["containers"][0]["name"], "image": IMAGE, "ready": pod.is_ready, "state": state}
        conditions = [{"type": "Ready", "status": str(pod.is_ready)}]
        status = {"phase": phase, "podIP": pod.ip, "conditions": conditions, "containerStatuses": [container]}
        self.cluster.call("PATCH", f"{self.api}/pods/{pod.name}/status", {"status": status})

    def publish_names(self) -> None:
        """As for a headless Service, whose name gives its ready pods."""
        services = self.cluster.call("GET", f"{self.api}/services")["items"]
        lines = ["127.0.0.1 localhost"]
        for pod in self.pods.values():
            if pod.exit_code is not None or pod.is_lost:
                continue
            names = [pod.spec.get("hostname", pod.name)]
            if "subdomain" in pod.spec:
                names.append(f"{names[0]}.{pod.spec['subdomain']}")
            for service in services:
                if pod.is_ready and service["spec"]["selector"].items() <= pod.labels.items():
                    names.append(service["metadata"]["name"])
            lines.append(f"{pod.ip} {' '.join(names)}")
        (self.directory / "etc/new").write_text("\n".join(lines) + "\n")
        (self.directory / "etc/new").rename(self.directory / "etc/hosts")

    def lose_node(self, node: str) -> None:
        """As in a loss of power, no connection is closed, and nothing more is reported."""
        self.lost_nodes.add(node)
        for pod in self.pods.values():
            if pod.spec["nodeName"] == node:
                run("ip", "-n", network_name(pod.ip), "link", "set", "eth0", "down")
                pod.is_lost = True
                pod.process.kill()

    def start(self, item: Json) -> Pod:
        name, spec, labels = item["metadata"]["name"], item["spec"], item["metadata"]["labels"]
        [container] = spec["containers"]
        assert container["image"] == IMAGE
        index = labels.get("batch.kubernetes.io/job-completion-index")
        index = None if index is None else int(index)
        node_ip = self.node_ips[spec["nodeName"]]
        ip = new_address(":" in node_ip)
        host_ports = [port for port in container.get("ports", []) if "hostPort" in port]
        assert all(port["hostPort"] == port["containerPort"] for port in host_ports)
        # In place of forwarding a port, the pod gets its node's address too.
        connect([ip, node_ip] if host_ports else [ip])

        root = self.directory / name
        (root / "dev").mkdir(parents=True)
        if "nvidia.com/gpu" in container["resources"].get("limits", {}):
            (root / "dev/nvidia0").touch()
            (root / "dev/nvidia0").chmod(0o666)
        mounts = [f"{path}:{path}" for path in SYSTEM if os.path.exists(path)]
        mounts += [f"{BUILT}/coordinator:/opt/bin/coordinator", f"{BUILT}/examples/train:/opt/bin/example"]
        mounts += [f"{self.directory}/etc:/etc", f"{self.directory}/app:/app"]
        group = spec["securityContext"].get("fsGroup")
        volumes = {volume["name"]: volume for volume in spec.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            mounts.append(f"{self.volume(volumes[mount['name']], name, group)}:{mount['mountPath']}")

        variables = self.variables(item, node_ip) | self.faults.pop(index, {})
        words = [f"{key}={value}" for key, value in variables.items()]
        words += [expand(word, variables) for word in container["command"] + container.get("args", [])]
        enter = ["nsenter", f"--net=/run/netns/{network_name(ip)}"]
        enter += ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
        runtime = ["sh", Path(__file__).with_name("kubernetes_container.sh"), root, spec.get("hostname", name)]
        log = self.directory / f"{name}.log"
        with open(log, "w") as file:
            command = [*enter, *runtime, str(group or ""), *mounts, "--", *words]
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        return Pod(name, index, spec, labels, ip, process, log)

    def volume(self, volume: Json, pod_name: str, group: int | None) -> Path:
        if "emptyDir" in volume:
            path = self.directory / f"{pod_name}-{volume['name']}"
            path.mkdir()
            path.chmod(0o777)
            return path
        path = self.directory / f"claim-{volume['persistentVolumeClaim']['claimName']}"
        if not path.exists():
            # As a fresh ext4 file system is.
            (path / "lost+found").mkdir(mode=0o700, parents=True)
            if group is not None:
                shutil.chown(path, group=group)
                path.chmod(0o2775)
        return path

    def variables(self, item: Json, node_ip: str) -> dict[str, str]:
        fields = {"status.hostIP": node_ip, "spec.nodeName": item["spec"]["nodeName"]}
        for kind in ["labels", "annotations"]:
            fields |= {f"metadata.{kind}['{key}']": value for key, value in item["metadata"].get(kind, {}).items()}
        variables = dict(IMAGE_VARIABLES)
        for entry in item["spec"]["containers"][0]["env"]:
            source = entry.get("valueFrom", {})
            if secret := source.get("secretKeyRef"):
                data = self.cluster.call("GET", f"{self.api}/secrets/{secret['name']}")["data"]
                variables[entry["name"]] = base64.b64decode(data[secret["key"]]).decode()
            elif source:
                variables[entry["name"]] = fields[source["fieldRef"]["fieldPath"]]
            else:
                variables[entry["name"]] = expand(entry["value"], variables)
        return variables


def expand(text: str, variables: dict[str, str]) -> str:
    return re.sub(r"\$\((\w+)\)", lambda match: variables.get(match[1], match[0]), text)


def network_name(ip: str) -> str:
    return "p" + re.sub(r"\W", "-", ip)


def connect(ips: list[str]) -> None:
    name = network_name(ips[0])
    outside = [f"netns add {name}", f"link add name {name} up master switch type veth peer name eth0 netns {name}"]
    run("ip", "-batch", "-", text="\n".join(outside))
    inside = [f"address add {ip}/64 dev eth0 nodad" if ":" in ip else f"address add {ip}/16 dev eth0" for ip in ips]
    run("ip", "-n", name, "-batch", "-", text="\n".join([*inside, "link set lo up", "link set eth0 up"]))


def passes_probes(pod: Pod) -> bool:
    container = pod.spec["containers"][0]
    host = f"[{pod.ip}]" if ":" in pod.ip else pod.ip
    for kind in ["startupProbe", "readinessProbe", "livenessProbe"]:
        if probe := container.get(kind):
            url = f"http://{host}:{probe['httpGet']['port']}{probe['httpGet']['path']}"
            try:
                urllib.request.urlopen(url, timeout=probe["timeoutSeconds"]).close()
            except OSError:
                return False
    return True
