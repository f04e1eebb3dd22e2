"""How gloo's ranks find each other."""

import re
import socket
from pathlib import Path

from jobs import run, script

COUNTING = """
    import os, re, urllib.request, torch.distributed as dist

    def calls():
        metrics = urllib.request.urlopen(f"http://{os.environ['PAGE']}/metrics").read().decode()
        return int(re.search(r"(?m)^coord.*_calls_total (.*)", metrics)[1])

    dist.init_process_group("gloo")
    dist.barrier()
    before = calls() if dist.get_rank() == 0 else 0
    dist.barrier()
    for _ in range(20):
        dist.new_group()
    dist.barrier()
    if dist.get_rank() == 0:
        print("calls for each group and rank:", (calls() - before) // 20 // 3)
    dist.destroy_process_group()
"""

LATE = """
    import datetime, os, time, torch.distributed as dist

    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    store.set_timeout(datetime.timedelta(seconds=0.2))
    time.sleep(dist.get_rank())
    dist.barrier(dist.new_group(timeout=datetime.timedelta(minutes=2)))
    assert store.timeout == datetime.timedelta(seconds=0.2) and "GLOO_ENABLE_STORE_V2_API" not in os.environ
    dist.destroy_process_group()
"""


def test_a_rank_reads_all_addresses_in_one_call(tmp_path: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        page = f"127.0.0.1:{probe.getsockname()[1]}"
    ended = run(f"--torch -n 3 --no-auth --http {page}", script(tmp_path, COUNTING), PAGE=page)
    assert re.findall(r"rank: (\d+)", ended.output) == ["2"], ended.output


def test_a_late_rank_has_its_groups_timeout_and_not_the_stores(tmp_path: Path) -> None:
    ended = run("--torch -n 2", script(tmp_path, LATE))
    assert ended.status == 0, ended.output
