"""Unchanged PyTorch scripts that hang, and others that only seem to."""

import re
from pathlib import Path

from jobs import run, script

PRELUDE = """
    import ctypes, datetime, os, time
    import torch
    import torch.distributed as dist

    def total(group=None):
        dist.all_reduce(torch.ones(1), group=group)
"""

HANGS = """
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 9
        def __getitem__(self, index): time.sleep(600)

    def own_code(): time.sleep(600)
    def holds_gil(): ctypes.PyDLL(None).sleep(600)
    def loader(): next(iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")))
    def sub_group(): time.sleep(600)
    def pipeline(): time.sleep(600)
    def mismatch(): dist.broadcast(torch.ones(1), 0)
    def clean_up():
        try:
            raise ValueError("bad batch")
        finally:
            time.sleep(600)

    faults = [own_code, holds_gil, loader, sub_group, pipeline, mismatch, clean_up]
    fault = faults[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
    dist.init_process_group("gloo")
    rank, front, pair = dist.get_rank(), dist.new_group([0, 1]), dist.new_group([1, 2])
    total()
    if rank == 2:
        fault()
    if rank == 1 and fault is sub_group:
        total(pair)
    if rank == 1 and fault is pipeline:
        dist.recv(torch.ones(1), 2, group=pair)
    if rank == 0 and fault in (sub_group, pipeline):
        total(front)
    total()
"""


def test_each_kind_of_hang_ends_with_its_rank_and_its_line(tmp_path: Path) -> None:
    options = "--torch -n 3 --max-restarts 6 --hang-timeout 3s --heartbeat-timeout 5s"
    ended = run(options, script(tmp_path, PRELUDE, HANGS))
    causes = re.findall(r"^coordinator: (?:restart \d of 6, after|the job failed:) (.*)", ended.output, re.MULTILINE)
    late = "has not entered all-reduce 2 of the group of 3; 2 others"
    expected = [
        (late, "own_code"),
        (late, "holds_gil"),
        (late, "loader"),
        ("has not entered all-reduce 1 of the group of 2; one other", "sub_group"),
        ("has not entered transfer 1 of the group of 2; one other", "pipeline"),
        ("has entered broadcast in the place of all-reduce 2", "mismatch"),
        ("handling ValueError: bad batch", "clean_up"),
    ]
    assert len(causes) == len(expected), ended.output
    for cause, (words, function) in zip(causes, expected, strict=True):
        assert cause.startswith("DeadlineExceeded: worker:2 ") and words in cause, ended.output
        assert f", in {function} (train.py:" in cause, ended.output
    assert "a child:" in ended.output and "__getitem__ (train.py:" in ended.output, ended.output


def test_a_deadlock_ends_the_job_on_default_settings(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    dist.broadcast(torch.ones(1), 0) if dist.get_rank() == 1 else total()
    """
    ended = run("--torch -n 3", script(tmp_path, PRELUDE, body))
    assert re.search(r"failed: .* worker:1 .* broadcast in the place of all-reduce 1 .*deadlock", ended.last_line), (
        ended
    )


def test_what_an_earlier_group_left_unfinished_is_no_deadlock(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    rank, kept = dist.get_rank(), dist.group.WORLD
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    time.sleep(14 * (rank == 0))
    dist.barrier()
    print("passed", flush=True)
    os._exit(0)
    """
    ended = run("--torch -n 2", script(tmp_path, PRELUDE, body))
    assert ended.output.count("] passed") == 2 and "deadlock" not in ended.output, ended.output


def test_a_collective_that_all_have_entered_is_told_from_a_late_rank(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    # Each waits for the other to send.
    dist.broadcast(torch.ones(1), 1 - dist.get_rank())
    """
    ended = run("--torch -n 2 --hang-timeout 7s", script(tmp_path, PRELUDE, body))
    assert "worker:0-1 have all entered broadcast 1 of their group" in ended.last_line, ended.output


def test_the_scripts_own_timeout_blames_the_rank_that_did_not_come(tmp_path: Path) -> None:
    body = """
    def load_batch(): time.sleep(600)

    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=6))
    try:
        if dist.get_rank() == 1:
            load_batch()
        total(group)
    finally:
        dist.destroy_process_group()
    """
    ended = run("--torch -n 2", script(tmp_path, PRELUDE, body))
    assert "failed: DeadlineExceeded: worker:1 " in ended.last_line, ended.output
    assert "worker:0 gave up" in ended.last_line and "load_batch (train.py:" in ended.output, ended.output


def test_a_rank_that_saves_outlasts_the_hang_timeout(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    end = time.monotonic() + 10
    while dist.get_rank() == 0 and time.monotonic() < end:
        torch.save(torch.ones(1 << 20), __file__ + ".pt")
        time.sleep(0.02)
    total()
    dist.destroy_process_group()
    """
    ended = run("--torch -n 2 --hang-timeout 2s --heartbeat-timeout 5s", script(tmp_path, PRELUDE, body))
    assert ended.status == 0 and re.search(r"worker:0 .* has not entered .* It is writing", ended.output), ended.output


def test_groups_and_transfers_that_cannot_be_compared_are_no_hang(tmp_path: Path) -> None:
    body = """
    def differ(rank, group=None):
        dist.barrier(group) if rank == 0 else total(group)

    def compute(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    dist.init_process_group("gloo")
    rank, tensor = dist.get_rank(), torch.ones(1)
    dist.ProcessGroup(dist.HashStore(), 0, 1).shutdown()
    differ(rank, dist.new_group([rank]))
    for source in (0, None):
        dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, source)
    compute(6)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    differ(rank)
    compute(6)
    """
    ended = run("--torch -n 2 --hang-timeout 3s --heartbeat-timeout 5s", script(tmp_path, PRELUDE, body))
    assert ended.status == 0 and "entered" not in ended.output and "unseen" not in ended.output, ended.output
