"""Runs `coordinator torchrun --warm` across hosts, with relays, a state directory and the default token and TLS.

    python tests/system/soak.py [--seconds N] [--seed N]

First it hangs tasks and kills every kind of process at random. For the last third it hits only tasks, and the memory
of all that lasts must stay level. Two coordinators share a directory. Of four hosts one is a spare, and two come
through a rack's relay. The interpreter must have the package and PyTorch. It has a network namespace of its own.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

HOSTS, TASKS_PER_HOST = 3, 1
PATIENCE = 90
# It is not 127.0.0.1, so that connections to it have TLS.
IP = "192.0.2.1"
COORDINATORS = f"{IP}:7001,{IP}:7002"
RACK = f"{IP}:7003"
# What a process may gain in the second half of the last third.
GROWTH_KIB = 512
# A shorter soak says nothing of memory.
LONG = 300


class Step(NamedTuple):
    generation: int
    rank: int
    pid: int
    host: str


def commands(directory: Path) -> dict[str, list[str]]:
    serve = f"serve --nodes {HOSTS} --max-restarts unlimited --state-dir state --standby --exit-when-done"
    serve += " --hang-timeout 15s"
    task = [str(Path(__file__).resolve().with_name("soak_task.py")), str(directory)]
    named = {"rack": f"relay --address {COORDINATORS} --bind {RACK}".split()}
    for index, address in enumerate(COORDINATORS.split(",")):
        named[f"coordinator{index}"] = f"{serve} --bind {address}".split()
    for index in range(HOSTS + 1):
        upstream = RACK if index % 2 else COORDINATORS
        named[f"n{index}"] = [*f"torchrun --warm --join {upstream} --nproc-per-node {TASKS_PER_HOST}".split(), *task]
    return named


class Soak:
    def __init__(self, directory: Path, seed: int) -> None:
        self.directory = directory
        self.random = random.Random(seed)
        self.variables = {"PATH": os.environ["PATH"], "HOME": str(directory), "GLOO_SOCKET_IFNAME": "lo"}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.steps = (directory / "steps").open("a+")
        self.generation = 0
        # A host's memory grows when it first runs tasks.
        self.unused: set[str] = set()
        self.pauses: dict[str, list[float]] = defaultdict(list)
        self.tasks: dict[int, Step] = {}

    def start(self, name: str) -> None:
        if name.startswith("n"):
            self.unused.add(name)
        with (self.directory / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [Path(sys.executable).with_name("coordinator"), *commands(self.directory)[name]],
                cwd=self.directory,
                env={**self.variables, "COORDINATOR_HOST": name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def read_steps(self) -> list[Step]:
        steps = [Step(int(a), int(b), int(c), host) for a, b, c, host in map(str.split, self.steps.readlines())]
        for step in steps:
            assert step.generation >= self.generation, "two generations ran at once"
            self.generation = step.generation
            self.tasks[step.rank] = step
            self.unused.discard(step.host)
        return steps

    def await_progress(self) -> None:
        """Waits until every task of one generation has made a whole step that began after now."""
        self.read_steps()
        made: dict[tuple[int, int], int] = defaultdict(int)
        deadline = time.monotonic() + PATIENCE
        while any(made[self.generation, rank] < 2 for rank in range(HOSTS * TASKS_PER_HOST)):
            assert time.monotonic() < deadline, "the job hangs"
            for name, process in self.processes.items():
                assert process.poll() is None, f"{name} exited with {process.returncode}"
            time.sleep(0.02)
            for step in self.read_steps():
                made[step.generation, step.rank] += 1

    def failures(self) -> dict[int, str]:
        """The root cause of each recent generation."""
        command = [Path(sys.executable).with_name("coordinator"), "history", "--json", "--address", COORDINATORS]
        lines = subprocess.check_output(command, env=self.variables, timeout=PATIENCE).splitlines()
        entries = [entry for entry in map(json.loads, lines) if entry["kind"] == "failed"]
        return {entry["generation"]: entry["message"] for entry in reversed(entries)}

    def restart(self, *names: str) -> None:
        for name in names:
            self.processes[name].kill()
            self.processes[name].wait()
        time.sleep(self.random.uniform(0, 2))
        for name in names:
            self.start(name)

    def coordinator(self, is_serving: bool) -> str:
        listening = subprocess.check_output(["ss", "--listening", "--tcp", "--numeric"], text=True)
        serving = [address in listening for address in COORDINATORS.split(",")]
        assert sum(serving) == 1, "not exactly one coordinator serves"
        return f"coordinator{serving.index(is_serving)}"

    def any_task(self) -> Step:
        return self.tasks[self.random.randrange(HOSTS * TASKS_PER_HOST)]

    # Each kill returns the words that the root cause must have, or None if nothing may fail.

    def kill_task(self) -> str:
        task = self.any_task()
        os.kill(task.pid, signal.SIGKILL)
        return f"worker:{task.rank} "

    def kill_progress(self) -> str:
        task = self.any_task()
        (self.directory / f"hang-{task.pid}").touch()
        deadline = time.monotonic() + PATIENCE
        while self.generation not in self.failures():
            assert time.monotonic() < deadline, "the hang was not ended"
            time.sleep(1)
        return f"worker:{task.rank} "

    def kill_host(self) -> str:
        host = self.any_task().host
        self.restart(host)
        return host

    def kill_spare(self) -> None:
        (spare,) = {f"n{index}" for index in range(HOSTS + 1)} - {task.host for task in self.tasks.values()}
        self.restart(spare)

    def kill_reaper_and_standbys(self) -> None:
        run = self.processes[self.any_task().host].pid
        lists = Path(f"/proc/{run}/task").glob("*/children")
        children = {int(pid) for path in lists for pid in path.read_text().split()}
        for pid in children - {task.pid for task in self.tasks.values()}:
            os.kill(pid, signal.SIGKILL)

    def kill_relay(self) -> None:
        self.restart("rack")

    def kill_coordinator(self) -> None:
        self.restart(self.coordinator(is_serving=True))

    def kill_waiting_coordinator(self) -> None:
        self.restart(self.coordinator(is_serving=False))

    def kill_all_upstream(self) -> None:
        self.restart("rack", "coordinator0", "coordinator1")

    def kill_task_and_coordinator(self) -> str:
        coordinator = self.coordinator(is_serving=True)
        culprit = self.kill_task()
        self.restart(coordinator)
        return culprit

    def survive(self, kill: Callable[[], str | None]) -> None:
        generation = self.generation
        culprit = kill()
        self.await_progress()
        cause = self.failures().get(generation)
        if culprit is None:
            assert self.generation == generation, f"a false failure: {cause}"
        else:
            assert cause and culprit in cause, f"{culprit} was killed, and the root cause is {cause}"
            assert self.generation == generation + 1, f"one kill cost several restarts: {self.failures()}"

    def survive_for(self, seconds: float, kills: list[Callable[[], str | None]]) -> None:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for kill in self.random.sample(kills, len(kills)):
                # Sometimes long enough for the standbys to be ready.
                time.sleep(self.random.choice([0, 0.5, 1, 12 if seconds >= LONG / 6 else 0]))
                print(f"{time.strftime('%T')} {kill.__name__}", file=sys.stderr, flush=True)
                began = time.monotonic()
                self.survive(kill)
                self.pauses[kill.__name__].append(time.monotonic() - began)

    def memory(self) -> dict[str, int]:
        pids = {name: process.pid for name, process in self.processes.items() if name not in self.unused}
        statuses = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in pids.items()}
        return {name: int(status.split("RssAnon:")[1].split()[0]) for name, status in statuses.items()}

    def check_memory(self, seconds: float) -> None:
        samples = []
        for _ in range(2):
            self.survive_for(seconds / 2, [self.kill_task, self.kill_task, self.kill_progress])
            samples.append(self.memory())
        before, after = samples
        print("memory, KiB:", ", ".join(f"{name} {before[name]} to {after[name]}" for name in before))
        assert all(after[name] - before[name] <= GROWTH_KIB for name in before), "memory is not level"
        warm = (self.directory / "warm").read_text().split()
        assert "True" in warm, "no task started warm"
        print(f"{warm.count('True')} of {len(warm)} tasks started warm")

    def run(self, seconds: float) -> None:
        for name in commands(self.directory):
            self.start(name)
        self.await_progress()
        self.survive_for(seconds * 2 / 3, [getattr(self, name) for name in dir(self) if name.startswith("kill_")])
        if seconds >= LONG:
            self.check_memory(seconds / 3)

        members = {task.host for task in self.tasks.values()}
        (self.directory / "stop").touch()
        for host in members:
            assert self.processes[host].wait(PATIENCE) == 0, f"{host} did not finish"
        fences = [int(line) for line in (self.directory / "fences").read_text().split()]
        assert fences == sorted(set(fences)), "the fences did not rise"
        for name, times in sorted(self.pauses.items()):
            print(f"{name}: {len(times)} times; stepping again after {median(times):.1f} s, at most {max(times):.1f} s")
        print(f"ok: the soak, with {self.generation} generations and {len(fences)} grants of a lock")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.isolated:
        network = f'ip link set lo up && ip address add {IP}/32 dev lo && exec "$@"'
        isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", network, "sh"]
        os.execvp("unshare", [*isolate, sys.executable, *sys.argv, "--isolated"])

    with tempfile.TemporaryDirectory() as directory:
        soak = Soak(Path(directory), args.seed)
        try:
            soak.run(args.seconds)
        except BaseException:
            for log in sorted(Path(directory).glob("*.log")):
                print(f"== {log.name}", *log.read_text().splitlines()[-25:], sep="\n", file=sys.stderr)
            raise
        finally:
            for process in soak.processes.values():
                process.kill()
                process.wait()


main()
