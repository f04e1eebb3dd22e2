"""What one case of kubernetes.py has to itself: a namespace with its Secret, nodes, volumes and image."""

import json
import re
from collections.abc import Callable
from typing import Any

from kubernetes_cluster import BUILT, ROOT, Cluster, Json, eventually, parse, run
from kubernetes_kubelet import IMAGE, Kubelet, Pod, new_address

GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}


def manifest(name: str) -> str:
    return (ROOT / "docs" / name).read_text().replace("YOUR_IMAGE", IMAGE)


class Site:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.kubelet = Kubelet(cluster, name)
        annotations = {"scheduler.alpha.kubernetes.io/node-selector": f"case={name}"}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "annotations": annotations}})
        self.token = run(BUILT / "coordinator", "token").strip()
        secret = {"metadata": {"name": "coordinator"}, "stringData": {"token": self.token}}
        cluster.call("POST", f"{self.kubelet.api}/secrets", secret)
        for claim, mode in [("coordinator", "ReadWriteOnce"), ("checkpoints", "ReadWriteMany")]:
            spec = {"capacity": {"storage": "1Ti"}, "accessModes": [mode], "hostPath": {"path": "/unused"}}
            spec["claimRef"] = {"namespace": name, "name": claim}
            cluster.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": f"{name}-{claim}"}, "spec": spec})

    def add_nodes(self, with_gpus: int, is_ipv6: bool = False) -> None:
        """There are also two without."""
        for number in range(2 + with_gpus):
            name, has_gpus = f"{self.name}-{number}", number >= 2
            self.kubelet.node_ips[name] = new_address(is_ipv6)
            room = {"cpu": "8", "memory": "64Gi", "pods": "110", "nvidia.com/gpu": "8" if has_gpus else "0"}
            node = {
                "metadata": {"name": name, "labels": {"case": self.name}},
                "spec": {"taints": [GPU_TAINT] if has_gpus else []},
                "status": {"capacity": room, "allocatable": room},
            }
            self.cluster.call("POST", "/api/v1/nodes", node)

    def install(self, name: str, text: str) -> None:
        """Puts a program into the image, for the tasks that start from now on."""
        new = self.kubelet.directory / "app/new"
        new.write_text(text)
        new.chmod(0o755)
        new.rename(new.with_name(name))

    def train_for(self, steps: int) -> None:
        self.install("train", f'#!/bin/sh\nexec example "$@" {steps} 200\n')

    def apply(self, text: str) -> None:
        run("kubectl", "apply", "--namespace", self.name, "--server-side", "--validate=strict", "-f", "-", text=text)

    def apply_objects(self, objects: list[Json]) -> None:
        self.apply("\n".join(map(json.dumps, objects)))

    def wait(self, what: str, find: Callable[[], Any]) -> Any:
        """The kubelet works only meanwhile, so a case never races it."""

        def step() -> Any:
            self.kubelet.sync()
            return find()

        return eventually(what, step)

    def pods(self, app: str | None = None) -> list[Pod]:
        """Those that have ever started, oldest first. The Job's have no app."""
        return [pod for pod in self.kubelet.pods.values() if pod.labels.get("app") == app]

    def newest(self, index: int) -> Pod:
        return [pod for pod in self.pods() if pod.index == index][-1]

    def exit_codes(self, index: int) -> list[int | None]:
        return [pod.exit_code for pod in self.pods() if pod.index == index]

    def printed(self, pattern: str) -> list[str]:
        return [found for pod in self.pods() for found in re.findall(pattern, pod.output())]

    def await_starts(self, count: int) -> None:
        self.wait(f"{count} starts of tasks", lambda: len(self.printed("starts at step")) >= count)

    def evict(self, pod: Pod) -> None:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        self.cluster.call("POST", f"{self.kubelet.api}/pods/{pod.name}/eviction", eviction)

    def abort(self, message: str) -> None:
        [coordinator] = self.pods("coordinator")
        run(
            "env",
            f"COORDINATOR_TOKEN={self.token}",
            BUILT / "coordinator",
            "abort",
            "--address",
            coordinator.ip,
            message,
        )

    def await_job(self, outcome: str, failed_pods: int | None) -> None:
        """`failed_pods` is how many have used up a retry."""

        def ended() -> Json | None:
            [job] = self.cluster.call("GET", f"/apis/batch/v1/namespaces/{self.name}/jobs")["items"]
            return job["status"] if {"Complete", "Failed"} & conditions(job["status"]) else None

        status = self.wait("the Job's end", ended)
        assert outcome in conditions(status), status
        assert failed_pods in (None, status.get("failed", 0)), status

    def logs(self) -> str:
        lines = []
        for pod in self.kubelet.pods.values():
            lines.append(f"--- {pod.name} on {pod.spec['nodeName']}, exit code {pod.exit_code}")
            lines += pod.output().splitlines()[-12:]
        return "\n".join(lines)


def conditions(status: Json) -> set[str]:
    return {condition["type"] for condition in status.get("conditions", []) if condition["status"] == "True"}


def container_of(workload: Json) -> Json:
    [container] = workload["spec"]["template"]["spec"]["containers"]
    return container


def with_relays() -> list[Json]:
    """kubernetes.yaml, changed as the comment in kubernetes-relays.yaml says."""
    snippet = "\n".join(re.findall(r"^#(   .*)", manifest("kubernetes-relays.yaml"), re.MULTILINE))
    [parsed] = parse(f"apiVersion: v1\nkind: Snippet\nmetadata: {{name: snippet}}\nenv:\n{snippet}")
    *rest, coordinator, job = parse(manifest("kubernetes.yaml"))
    task = container_of(job)
    task["env"] = [entry for entry in task["env"] if entry["name"] != "COORDINATOR_ADDRESS"] + parsed["env"]
    return [*rest, coordinator, job]


def as_kubeflow_would() -> list[Json]:
    """The claim of kubeflow.yaml, and the Job that Kubeflow Trainer and JobSet make of the rest."""
    claim, runtime, train_job = parse(manifest("kubeflow.yaml"))
    assert train_job["spec"]["runtimeRef"] == {"kind": runtime["kind"], "name": runtime["metadata"]["name"]}
    assert "torch" in runtime["spec"]["mlPolicy"]
    [replicated] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    job = {"apiVersion": "batch/v1", "kind": "Job", **replicated["template"]}
    name, trainer, container = train_job["metadata"]["name"], train_job["spec"]["trainer"], container_of(job)
    assert job["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    assert container["name"] == "node"
    job["metadata"]["name"] = f"{name}-{replicated['name']}-0"
    job["spec"] |= {"completions": trainer["numNodes"], "parallelism": trainer["numNodes"]}
    job["spec"]["template"]["spec"]["subdomain"] = name
    container["resources"] = trainer["resourcesPerNode"]
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    container["env"] += [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": "auto"},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": index}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return [claim, job]
