"""`run --torch` across hosts, each a `run` on this machine. Importing torch is slow, so cases share a job."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from jobs import COORDINATOR, LIMIT, environment, script

# It knows nothing of the coordinator. The file `raise` makes rank 1 raise, once.
TRAIN = """
    import os, time
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    try:
        dist.all_reduce(torch.ones(1))
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(f"pid {os.getpid()} trains, one of {dist.get_world_size()} after {restarts}")
        while True:
            if dist.get_rank() == 1 and os.path.exists("raise"):
                os.remove("raise")
                raise ValueError("bad batch")
            dist.all_reduce(torch.ones(1))
            time.sleep(0.01)
    finally:
        dist.destroy_process_group()
"""


class Host:
    def __init__(self, directory: Path, name: str, options: str) -> None:
        self.log = directory / f"{name}.log"
        command = [COORDINATOR, "run", "--torch", "-n", "1", *options.split(), "--", *script(directory, TRAIN)]
        with self.log.open("w") as log:
            variables = environment(COORDINATOR_HOST=name)
            self.process = subprocess.Popen(command, cwd=directory, env=variables, stdout=log, stderr=log)

    def expect(self, pattern: str) -> str:
        """Waits for a match in the output, and returns its last group."""
        deadline = time.monotonic() + LIMIT
        while True:
            has_ended = self.process.poll() is not None
            if found := re.search(pattern, self.log.read_text()):
                return found[found.lastindex or 0]
            assert not has_ended and time.monotonic() < deadline, f"no {pattern!r} in:\n{self.log.read_text()}"
            time.sleep(0.05)


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Callable[[str, str], Host]]:
    with ExitStack() as stack:

        def start(name: str, options: str) -> Host:
            host = Host(tmp_path, name, options)
            stack.enter_context(host.process)
            stack.callback(host.process.kill)
            return host

        yield start


def test_an_exception_a_killed_host_and_sigterm_to_a_host(tmp_path: Path, start: Callable[[str, str], Host]) -> None:
    a = start("a", "--nodes 1:2 --settle 10m --max-restarts 2 --bind 127.0.0.1:0")
    join = "--join " + a.expect(r"status --address (\S+)\s")
    b = start("b", join)
    b.expect("one of 2 after 0")
    c = start("c", join)
    c.expect("waits as a spare")

    (tmp_path / "raise").touch()
    [cause] = {host.expect(r"restart 1 of 2, after (.*)\n") for host in (a, b)}
    assert re.fullmatch(r"\w+: worker:1 .*host b.*ValueError: bad batch", cause)

    task = int(b.expect(r"pid (\d+) trains, one of 2 after 1"))
    a.expect("one of 2 after 1")
    b.process.send_signal(signal.SIGSTOP)
    os.kill(task, signal.SIGKILL)
    b.process.kill()
    assert "host b (worker:1) was lost" in a.expect(r"restart 2 of 2, after (.*)\n")
    c.expect("one of 2 after 2")

    # No restart is left, so the job would end if this took one.
    d = start("d", join)
    d.expect("waits as a spare")
    c.process.terminate()
    assert c.process.wait(LIMIT) == 75
    c.expect("has been drained")
    d.expect("one of 2 after 2")

    a.process.terminate()
    assert [host.process.wait(LIMIT) for host in (a, d)] == [75, 75]
    [cause] = {host.expect(r"the job was preempted, so the exit status is 75: (.*)\n") for host in (a, d)}
    assert "SIGTERM" in cause
