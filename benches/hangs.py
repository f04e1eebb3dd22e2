"""How soon a rank that hangs is named, who is blamed, and what following the collectives costs, beside torchrun.

Run it with a Python that has PyTorch and this package. It takes about a minute and a half.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import datetime, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=20))
tensor, times = torch.zeros(1), []
for _ in range(20):
    began = time.thread_time()
    works = [dist.all_reduce(tensor, async_op=True) for _ in range(100)]
    times.append((time.thread_time() - began) / 100)
    for work in works:
        work.wait()
if dist.get_rank() == 2:
    print(f"hangs now; an operation took {1e6 * min(times):.1f} us")
    time.sleep(100)
dist.all_reduce(tensor)
"""

# Each launcher, with the words that name a rank while the job runs, and those that blame one at its end.
LAUNCHERS = {
    "coordination_service torchrun": (r"worker:(\d) .* has not entered", r"the job failed: \w+: worker:(\d)"),
    "torch.distributed.run": (r"Root Cause", r"Root Cause.*?rank +: (\d)"),
}


def measure(launcher: str, script: Path) -> str:
    naming, blaming = LAUNCHERS[launcher]
    command = [sys.executable, "-m", *launcher.split(), "--standalone", "--nproc-per-node=3", str(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout is not None
        lines = [(time.monotonic(), line) for line in process.stdout]
    hung, cost = next((at, line.split("; ")[1].strip()) for at, line in lines if "hangs now" in line)
    named = next(at for at, line in lines if re.search(naming, line))
    blamed = re.findall(blaming, "".join(line for _, line in lines), re.DOTALL)
    return f"{launcher}: a rank was named after {named - hung:.1f} s; rank {blamed[0]} was blamed; {cost}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "train.py")
        path.write_text(SCRIPT)
        print("rank 2 hangs, and the script's own timeout is 20 s")
        for name in LAUNCHERS:
            print(measure(name, path))
