"""Times restarts of unchanged DDP and Trainer scripts, beside torchrun and NVIDIA's ft_launcher.

    python benches/restarts.py rank|host|night [--script ddp|trainer] [--runs N] [--seconds N]

`rank` kills one of two ranks on one host. `host` kills one of two hosts, with a third as a spare. Each time runs from
the SIGKILL until the next training step has ended. `night` gives each launcher the same schedule of kills and hangs,
counts the steps, and compares our account with the script's clock. Its jobs run at once, with their faults far apart.

Run it with a Python that has this package, PyTorch, and for the Trainer transformers and accelerate.
"""

import argparse
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from launchers import BIN, ENVIRONMENT, launchers

PRELUDE = """
import datetime, os, signal, time, torch, torch.distributed as dist
signal.signal(signal.SIGUSR1, lambda *_: time.sleep(3600))

def end_step():
    with open(f"steps-{dist.get_rank()}", "a") as file:
        file.write(f"{os.getpid()} {time.time()}\\n")
    # It stands for a GPU's work.
    time.sleep(0.05)
"""
SCRIPTS = {
    "ddp": """
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.randn(8, 32)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    end_step()
""",
    "trainer": """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

class Report(TrainerCallback):
    def on_step_end(self, *arguments, **options):
        end_step()

config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
options = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", max_steps=10**6, save_strategy="no")
data = [{"input_ids": text, "labels": text} for text in torch.randint(32, (64, 8))]
Trainer(GPT2LMHeadModel(config), options, train_dataset=data, callbacks=[Report()]).train()
""",
}
# Seconds. Our launcher pauses between restarts that are less than ten apart.
LIMIT, SETTLE, FAULT_INTERVAL = 240, 12, 90


class Job(ExitStack):
    def __init__(self, launcher: list[str], script: str) -> None:
        super().__init__()
        self.launcher = launcher
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (self.directory / "train.py").write_text(PRELUDE + SCRIPTS[script])
        self.hosts: list[subprocess.Popen[bytes]] = []
        # By default torchrun gives each generation the last one's keys, on which new tasks can hang.
        self.env = ENVIRONMENT | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "COORDINATOR_TOKEN": secrets.token_hex()}
        self.callback(self.end)

    def add_host(self, *flags: str) -> None:
        is_first_of_ours = "--warm" in self.launcher and not self.hosts
        own = ["--address-file", "address"] if is_first_of_ours else []
        command = [*self.launcher, *flags, *own, "--max-restarts=100", "--local-addr=127.0.0.1", "train.py"]
        with (self.directory / "log").open("a") as log:
            self.hosts.append(subprocess.Popen(command, cwd=self.directory, env=self.env, stdout=log, stderr=log))

    def end(self) -> None:
        for host in self.hosts:
            host.terminate()
        for host in self.hosts:
            with suppress(subprocess.TimeoutExpired):
                host.wait(40)
            host.kill()

    def steps(self, rank: int) -> list[tuple[int, float]]:
        """The pid and the time of each."""
        path = self.directory / f"steps-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(pid), float(at)) for pid, at in map(str.split, lines)]

    def status(self) -> Any:
        command = [str(BIN / "coordinator"), "status", "--json", "--address-file", "address"]
        return json.loads(subprocess.check_output(command, cwd=self.directory, env=self.env))

    def wait_for(self, find: Callable[[], Any], pause: float = 0.2) -> Any:
        deadline = time.monotonic() + LIMIT
        while not (found := find()):
            if time.monotonic() > deadline or self.hosts[0].poll() is not None:
                raise RuntimeError((self.directory / "log").read_text()[-3000:])
            time.sleep(pause)
        return found

    def settle(self) -> None:
        self.wait_for(lambda: self.steps(0) and self.steps(1))
        time.sleep(SETTLE)
        if "--warm" in self.launcher:
            self.wait_for(lambda: len(self.status()["warm_hosts"]) == len(self.hosts), pause=2)

    def time_restart(self, victims: list[int]) -> float:
        old, began = {pid for rank in (0, 1) for pid, _ in self.steps(rank)}, time.time()
        for pid in victims:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        resumed: float = self.wait_for(lambda: next((at for pid, at in self.steps(0) if pid not in old), None), 1)
        return resumed - began

    def standby_memory(self) -> str:
        launcher, tasks = self.hosts[0].pid, {self.steps(rank)[-1][0] for rank in (0, 1)}
        others = set(children(launcher)) - tasks
        standby = next(pid for pid in others if b"train.py" in Path(f"/proc/{pid}/cmdline").read_bytes())
        fields = dict(line.split(":") for line in Path(f"/proc/{standby}/status").read_text().splitlines())
        private, resident = (int(fields[name].split()[0]) >> 10 for name in ("RssAnon", "VmRSS"))
        return f"a standby has {private} MiB of its own, and {resident} MiB resident"


def children(pid: int) -> list[int]:
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def kill_ranks(launcher: list[str], script: str, runs: int) -> list[float]:
    with Job(launcher, script) as job:
        job.add_host("--standalone", "--nproc-per-node=2")
        times = []
        for run in range(runs):
            job.settle()
            if run == 0 and "--warm" in launcher:
                print(job.standby_memory())
            times.append(job.time_restart([job.steps(1)[-1][0]]))
        return times


def kill_host(launcher: list[str], script: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=benchmark"]
    with Job(launcher, script) as job:
        job.add_host(*flags)
        # The first must hold the rendezvous.
        time.sleep(8)
        job.add_host(*flags)
        job.wait_for(lambda: job.steps(0))
        job.add_host(*flags)
        job.settle()
        victim = job.hosts[1].pid
        # Our launcher's helper outlives it, and tells the coordinator.
        tasks = [pid for pid in children(victim) if b"internal-reaper" not in Path(f"/proc/{pid}/cmdline").read_bytes()]
        return job.time_restart([victim, *tasks])


def night(launcher: list[str], seconds: int, delay: float) -> str:
    time.sleep(delay)
    with Job(launcher, "ddp") as job:
        job.add_host("--standalone", "--nproc-per-node=2")
        began = job.wait_for(lambda: job.steps(0))[0][1]
        faults = range(FAULT_INTERVAL // 2, seconds - FAULT_INTERVAL // 3, FAULT_INTERVAL)
        for number, at in enumerate(faults):
            time.sleep(max(0, began + at - time.time()))
            os.kill(job.steps(1)[-1][0], signal.SIGUSR1 if number % 3 == 1 else signal.SIGKILL)
        time.sleep(max(0, began + seconds - time.time()))
        steps = job.steps(0)
        usual = median(later - earlier for (_, earlier), (_, later) in pairwise(steps))
        gaps = [later - earlier - usual for (old, earlier), (new, later) in pairwise(steps) if old != new]
        words = f"{len(steps)} steps, with {len(faults)} faults; by the script's clock {sum(gaps):.1f} s were lost"
        return words + (f", and by our account {job.status()['lost_seconds']:.1f} s" if "--warm" in launcher else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("fault", choices=["rank", "host", "night"])
    parser.add_argument("--script", choices=list(SCRIPTS), default="ddp")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--only", nargs="+", metavar="LAUNCHER", help="such as warm, coordinator or torchrun")
    arguments = parser.parse_args()
    commands = {"warm": [*launchers()["coordinator"], "--warm"], **launchers()}
    commands = {name: command for name, command in commands.items() if name in (arguments.only or commands)}
    if arguments.fault == "night":
        commands.pop("coordinator", None)
        delays = [index * FAULT_INTERVAL / len(commands) for index in range(len(commands))]
        with ThreadPoolExecutor() as pool:
            results = pool.map(night, commands.values(), [arguments.seconds] * len(commands), delays)
            print(*map("{}: {}".format, commands, results), sep="\n")
        return
    for name, command in commands.items():
        try:
            if arguments.fault == "rank":
                times = kill_ranks(command, arguments.script, arguments.runs)
            else:
                times = [kill_host(command, arguments.script) for _ in range(arguments.runs)]
            print(f"{name}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})", flush=True)
        except RuntimeError as log:
            print(f"{name}: it did not train again", flush=True)
            print(log, file=sys.stderr)


if __name__ == "__main__":
    main()
