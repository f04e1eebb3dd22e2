"""`--warm` with real PyTorch."""

import re
from pathlib import Path

from jobs import run, script

TRAINING = """
    import sys
    was_warm = "torch" in sys.modules
    import hashlib, json, os, subprocess, time, torch, torch.distributed as dist

    unseeded = torch.rand(1).item()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = hashlib.sha256(str([it.tolist() for it in model.parameters()]).encode()).hexdigest()
    print("ended", was_warm, weights, unseeded)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        status = [os.path.join(os.path.dirname(sys.executable), "coordinator"), "status", "--json"]
        while not json.loads(subprocess.check_output(status))["warm_hosts"]:
            time.sleep(0.5)
        dist.barrier()
        os.kill(os.getpid(), 9)
    dist.destroy_process_group()
"""


def test_a_warm_generation_trains_the_same_weights_with_its_own_random_numbers(tmp_path: Path) -> None:
    ended = run("--torch --warm -n 2 --max-restarts 1", script(tmp_path, TRAINING))
    assert ended.status == 0, ended.output
    warmth, weights, unseeded = zip(*re.findall(r"] ended (\w+) (\w+) (\S+)", ended.output), strict=True)
    assert warmth == ("False", "False", "True", "True"), ended.output
    assert (len(set(weights)), len(set(unseeded))) == (1, 4)
