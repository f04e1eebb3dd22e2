"""How soon a rank that hangs is named, and who is blamed, beside other launchers. Then what following a step costs.

Run it with a Python that has PyTorch and this package. It takes about two minutes.
"""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from launchers import ENVIRONMENT, launchers

HANG = """
import datetime, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
dist.barrier()
if dist.get_rank() == 2:
    print("hangs now")
    time.sleep(100)
dist.all_reduce(torch.zeros(1))
"""

# Only one of two groups is followed. They take turns, so that the machine's noise falls on both.
COST = """
import pathlib, statistics, threading, time, torch, torch.distributed as dist
from coordination_service.torch._progress import stop_following
dist.init_process_group("gloo")
followed, plain, tensor = dist.new_group(), dist.new_group(), torch.zeros(1)
stop_following(plain)

def cost(group):
    began = time.thread_time()
    works = [dist.all_reduce(tensor, group=group, async_op=True) for _ in range(20)]
    spent = time.thread_time() - began
    for work in works:
        work.wait()
    return 1e6 * spent / len(works)

began = time.monotonic()
low, middle, high = statistics.quantiles([cost(followed) - cost(plain) for _ in range(1000)])
watcher = next(it for it in threading.enumerate() if it.name == "coordinator-watcher")
share = time.clock_gettime(time.pthread_getcpuclockid(watcher.ident)) / (time.monotonic() - began)
if dist.get_rank() == 0:
    print(f"an operation costs {middle:.1f} us more (quartiles {low:.1f} and {high:.1f}), and the watcher {share:.3%}")
dist.destroy_process_group()
"""

# The words that name a rank while the job runs, and those that blame one at its end.
OURS = (r"worker:(\d) .* has not entered", r"the job failed: \w+: worker:(\d)")
THEIRS = (r"failed \(exitcode", r"failed \(exitcode.*?local_rank: (\d)")


def run(launcher: list[str], ranks: int, script: str) -> list[tuple[float, str]]:
    """Gives each line of output, with when it came."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "train.py").write_text(script)
        command = [*launcher, "--standalone", f"--nproc-per-node={ranks}", "train.py"]
        with subprocess.Popen(
            command, cwd=directory, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            assert process.stdout is not None
            return [(time.monotonic(), line) for line in process.stdout]


def main() -> None:
    print("rank 2 hangs, and the script's own timeout is 20 s")
    for name, launcher in launchers().items():
        naming, blaming = OURS if name == "coordinator" else THEIRS
        lines = run(launcher, 3, HANG)
        hung = next(at for at, line in lines if "hangs now" in line)
        named = next(at for at, line in lines if re.search(naming, line))
        blamed = re.findall(blaming, "".join(line for _, line in lines), re.DOTALL)
        print(f"{name}: a rank was named after {named - hung:.1f} s, and rank {blamed[0]} was blamed")
    print(next(line for _, line in run(launchers()["coordinator"], 2, COST) if "costs" in line), end="")


if __name__ == "__main__":
    main()
