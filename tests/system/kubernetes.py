"""Runs the manifests in docs/ against a real Kubernetes control plane, with this test as the kubelet.

It needs root, micromamba and `cargo build --bins --examples`. Arguments choose cases by name. The cases run side by
side, since most of their time is Kubernetes' own delays. Kubeflow's operator and PyTorch are not run.
"""

import re
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kubernetes_cluster import Cluster, isolate
from kubernetes_site import Site, as_kubeflow_would, manifest, with_relays

ENDLESS = 100_000
# How long Kubernetes waits before it detaches a lost node's volume by force.
DETACH_SECONDS = 360
TORCH_SCRIPT = """
import os, pathlib, sys, time
rank, size, master = (os.environ[name] for name in ["RANK", "WORLD_SIZE", "MASTER_ADDR"])
with open(f"/checkpoints/rank-{rank}", "a") as starts:
    starts.write(".")
    start = starts.tell()
print(f"start {start}: rank {rank} of {size} has {master}")
# It crashes once, when all have started.
while start == 1 and rank == "2":
    if len(list(pathlib.Path("/checkpoints").glob("rank-*"))) == int(size):
        sys.exit(3)
    time.sleep(0.1)
if start < int(pathlib.Path("last-start").read_text()):
    time.sleep(600)
"""


def start_hosts(site: Site) -> None:
    site.add_nodes(with_gpus=4)
    site.apply(manifest("kubernetes-hosts.yaml"))


def finishes(site: Site) -> None:
    site.train_for(5)
    start_hosts(site)
    site.await_job("Complete", failed_pods=0)
    assert len(site.printed("finished: weights")) == 4


def evicted_host(site: Site) -> None:
    site.train_for(ENDLESS)
    start_hosts(site)
    site.await_starts(4)
    site.evict(site.newest(1))
    # The others go on, until the new pod makes them start again.
    site.await_starts(4 + 3)
    site.train_for(1)
    site.await_job("Complete", failed_pods=0)
    assert site.exit_codes(1) == [75, 0]
    assert len(site.pods()) == 5
    assert re.search(r"starts at step [1-9]", site.newest(1).output()), "the new pod did not get the checkpoint"


def troubled_hosts(site: Site) -> None:
    site.kubelet.faults = {1: {"COORDINATOR_TOKEN": "wrong" * 8}, 2: {"CUDA_VISIBLE_DEVICES": "-1"}}
    site.train_for(5)
    start_hosts(site)
    site.await_job("Complete", failed_pods=2)
    assert [site.exit_codes(index) for index in range(4)] == [[0], [1, 0], [2, 0], [0]]
    assert site.printed("finished: weights")


def failed_job(site: Site) -> None:
    site.train_for(ENDLESS)
    start_hosts(site)
    site.await_starts(4)
    site.abort("the loss is NaN")
    site.await_job("Failed", failed_pods=None)
    # No later pod has begun another job, and each that got to its end has said why.
    assert len(site.printed("starts at step")) == 4
    told = [pod for pod in site.pods()[4:] if pod.exit_code == 1]
    assert told and all("the loss is NaN" in pod.output() for pod in told)


def lost_coordinator(site: Site) -> None:
    site.train_for(40)
    start_hosts(site)
    site.await_starts(4)
    [old] = site.pods("coordinator")
    site.kubelet.lose_node(old.spec["nodeName"])
    assert not site.printed("finished: weights")
    taints = [{"key": "node.kubernetes.io/unreachable", "effect": effect} for effect in ["NoSchedule", "NoExecute"]]
    site.cluster.call("PATCH", f"/api/v1/nodes/{old.spec['nodeName']}", {"spec": {"taints": taints}})
    site.await_job("Complete", failed_pods=0)
    assert len(site.pods("coordinator")) == 2
    assert len(site.printed("starts at step")) == len(site.printed("finished: weights")) == 4
    check_recovery_timeout(site)


def evicted_coordinator(site: Site) -> None:
    site.train_for(40)
    start_hosts(site)
    site.await_starts(4)
    site.evict(site.pods("coordinator")[0])
    site.await_job("Complete", failed_pods=0)
    assert [pod.exit_code for pod in site.pods("coordinator")] == [0, None]
    assert len(site.printed("starts at step")) == len(site.printed("finished: weights")) == 4


def check_recovery_timeout(site: Site) -> None:
    """Here a volume moves at once, so the time that a real one takes can only be added up."""
    spec = site.pods("coordinator")[0].spec
    [container] = spec["containers"]
    eviction = max(toleration["tolerationSeconds"] for toleration in spec["tolerations"])
    loading = container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"]
    [minutes] = re.findall(r"--recovery-timeout=(\d+)m", " ".join(container["args"]))
    assert int(minutes) * 60 > eviction + DETACH_SECONDS + loading


def indexed_job(site: Site) -> None:
    site.add_nodes(with_gpus=0)
    site.train_for(ENDLESS)
    site.apply(manifest("kubernetes.yaml"))
    site.await_starts(8)
    site.evict(site.newest(3))
    site.await_starts(16)
    site.train_for(1)
    site.newest(5).process.kill()
    # Only the kill has used up a retry of each index.
    site.await_job("Complete", failed_pods=8)
    for index in range(8):
        assert site.exit_codes(index) == [75, 137 if index == 5 else 1, 0]
        assert re.search(r"starts at step [1-9]", site.newest(index).output())
    check_recovery_timeout(site)


def relays(site: Site, is_ipv6: bool) -> None:
    site.add_nodes(with_gpus=1, is_ipv6=is_ipv6)
    site.train_for(5)
    site.apply(manifest("kubernetes-relays.yaml"))
    site.apply_objects(with_relays())
    site.wait("a relay on each node, tainted or not", lambda: len(site.pods("relay")) == 3)
    site.await_job("Complete", failed_pods=0)
    assert len(site.printed("finished: weights")) == 8


def relays_ipv4(site: Site) -> None:
    relays(site, is_ipv6=False)


def relays_ipv6(site: Site) -> None:
    relays(site, is_ipv6=True)


def start_kubeflow(site: Site, last_start: int) -> None:
    site.add_nodes(with_gpus=4)
    site.install("train.py", TORCH_SCRIPT)
    site.install("last-start", str(last_start))
    site.apply_objects(as_kubeflow_would())
    await_ranks(site, start=2)
    assert len(site.pods()) == 4, "the crash has cost a pod"


def await_ranks(site: Site, start: int) -> None:
    site.wait(f"start {start}", lambda: len(site.printed(f"start {start}:")) == 4)
    for index in range(4):
        assert f"start {start}: rank {index} of 4 has {site.newest(0).ip}\n" in site.newest(index).output()


def kubeflow_evictions(site: Site) -> None:
    start_kubeflow(site, last_start=4)
    site.evict(site.newest(3))
    await_ranks(site, start=3)
    # The first pod holds the coordinator, so it takes the others along.
    site.evict(site.newest(0))
    site.await_job("Complete", failed_pods=0)
    assert [site.exit_codes(index) for index in range(4)] == [[75, 0], [75, 0], [75, 0], [75, 75, 0]]


def kubeflow_killed_pod(site: Site) -> None:
    start_kubeflow(site, last_start=3)
    site.newest(0).process.kill()
    site.await_job("Complete", failed_pods=4)
    assert [site.exit_codes(index) for index in range(4)] == [[137, 0], [1, 0], [1, 0], [1, 0]]


# The longest come first.
CASES = [
    failed_job,
    lost_coordinator,
    indexed_job,
    kubeflow_evictions,
    kubeflow_killed_pod,
    evicted_host,
    evicted_coordinator,
    troubled_hosts,
    relays_ipv4,
    relays_ipv6,
    finishes,
]


def passes(cluster: Cluster, case: Callable[[Site], None]) -> bool:
    began = time.monotonic()
    site = Site(cluster, case.__name__.replace("_", "-"))
    try:
        case(site)
    except Exception:
        print(f"FAILED: {case.__name__}\n{traceback.format_exc()}{site.logs()}", flush=True)
        return False
    finally:
        for pod in site.kubelet.pods.values():
            pod.process.kill()
    print(f"ok: {case.__name__}, in {time.monotonic() - began:.0f} s", flush=True)
    return True


def main() -> None:
    known = {case.__name__: case for case in CASES}
    names = sys.argv[1:] or list(known)
    if not known.keys() >= set(names):
        sys.exit(f"the cases are {', '.join(known)}")
    isolate()
    cluster = Cluster()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda name: passes(cluster, known[name]), names))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
