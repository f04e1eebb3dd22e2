"""Unchanged PyTorch scripts, as real processes on gloo. Importing torch is slow, so cases share a job."""

import re
import subprocess
import sys
from pathlib import Path

import coordination_service as service
import pytest
from jobs import COORDINATOR, LIMIT, as_open_mpi, environment, run, script, together

EXAMPLE = Path(__file__).parents[4] / "examples" / "ddp.py"

PRELUDE = """
    import os, signal, sys, time, traceback
    import torch
    import torch.distributed as dist
    from torch.distributed import destroy_process_group

    def total(value=1, group=None):
        tensor = torch.tensor([value])
        dist.all_reduce(tensor, group=group)
        return tensor.item()

    def is_on_our_store():
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return type(store).__module__.startswith("coordination_service")
"""

# Rank 1 fails while the others are in a collective. Its slow clean-up gives their errors a head start.
FAULTS = """
    def train(fault):
        total()
        if dist.get_rank() == 1:
            if fault in ("raise", "caught"):
                raise ValueError("bad batch")
            if fault == "exit":
                sys.exit(3)
            os.kill(os.getpid(), signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        total()

    def main(fault, init_method=None):
        if fault == "early" and os.environ["RANK"] == "1":
            raise ValueError("bad config")
        dist.init_process_group("gloo", init_method=init_method)
        rank = dist.get_rank()
        try:
            train(fault)
        except Exception:
            if fault != "caught":
                raise
            traceback.print_exc()
            sys.exit(1)
        finally:
            destroy_process_group()
            if rank == 1:
                time.sleep(1.5)
"""


def test_the_example_trains_and_names_its_exception() -> None:
    ended = run("--torch -n 2", [sys.executable, str(EXAMPLE)])
    assert ended.status == 0, ended.output
    assert all(f"rank {rank} of 2: y = 3.00 x + 2.00" in ended.output for rank in range(2)), ended.output
    assert "WARN" not in ended.output

    ended = run("--torch -n 2", [sys.executable, str(EXAMPLE), "--fail", "1"])
    assert ended.status == 1
    assert re.search(r"job failed: \w+: worker:1 .*ValueError: bad batch$", ended.last_line), ended.output
    # Once in the rank's own traceback, and once as the root cause.
    assert ended.output.count("ValueError: bad batch") == 2, ended.output


def test_what_training_scripts_do(tmp_path: Path) -> None:
    body = """
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    def main():
        rank = int(os.environ["RANK"])
        for _ in range(2):
            dist.init_process_group("gloo")
            assert is_on_our_store() and total(rank + 1) == 3
            assert total(group=dist.new_group([0, 1])) == 2
            alone = [dist.new_group([each]) for each in range(2)]
            assert total(rank, alone[rank]) == rank
            destroy_process_group()

        dist.init_process_group("gloo", rank=1 - rank, world_size=2)
        assert dist.get_rank() == 1 - rank
        assert sum(torch.utils.data.DataLoader(range(10), num_workers=2)).item() == 45
        for number, kind in enumerate(AsyncCheckpointerType):
            path = f"{sys.argv[1]}/{number}"
            state = {f"of{rank}": torch.tensor([number + rank])}
            checkpoint.async_save(state, checkpoint_id=path, async_checkpointer_type=kind).result()
            dist.barrier()
            state = {"of0": torch.tensor([-1]), "of1": torch.tensor([-1])}
            checkpoint.load(state, checkpoint_id=path)
            assert [value.item() for value in state.values()] == [number, number + 1]

        import coordination_service as service

        with service.Agent.connect_from_env() as agent:
            assert agent.world().all_gather("ranks", str(rank)) == [b"0", b"1"]
        assert total(group=dist.new_group([0, 1])) == 2

        # One rank ends long before the shutdown timeout would let it.
        if rank == 0:
            time.sleep(3)
        print("done")

    if __name__ == "__main__":
        main()
    """
    ended = run("--torch -n 2 --shutdown-timeout 500ms", [*script(tmp_path, PRELUDE, body), str(tmp_path)])
    assert ended.status == 0, ended.output
    assert ended.output.count("] done") == 2


def test_each_kind_of_failure_is_blamed_on_its_rank_and_restarted(tmp_path: Path) -> None:
    causes = {
        "raise": "ValueError: bad batch$",
        "caught": "ValueError: bad batch$",
        "exit": "exited with code 3$",
        "kill": "SIGKILL",
        "freeze": "sent no heartbeat",
        "early": "ValueError: bad config$",
    }
    body = """
    faults = sys.argv[1:]
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt < len(faults):
        main(faults[attempt])
    else:
        dist.init_process_group("gloo")
        print("recovered with", total())
    """
    command = [*script(tmp_path, PRELUDE, FAULTS, body), *causes]
    ended = run(f"--torch -n 2 --heartbeat-timeout 3s --max-restarts {len(causes)}", command)
    restarts = re.findall(r"^coordinator: restart \d of \d, after (.*)", ended.output, re.MULTILINE)
    assert len(restarts) == len(causes), ended.output
    for line, cause in zip(restarts, causes.values(), strict=True):
        assert re.match(rf"\w+: worker:1 .*{cause}", line), ended.output
    assert ended.status == 0 and ended.output.count("recovered with 2") == 2, ended.output


@pytest.mark.parametrize(("fault", "cause"), [("kill", "closed its connection"), ("raise", "ValueError: bad batch")])
def test_the_url_finds_another_launcher_and_its_culprit(tmp_path: Path, fault: str, cause: str) -> None:
    victim, culprit = as_open_mpi(2, script(tmp_path, PRELUDE, FAULTS, f"main({fault!r}, 'coordinator://')"))
    assert victim.status == 1 and culprit.status != 0
    assert re.search(rf"worker:1 .*{cause}", victim.output), victim.output
    assert not re.search(r"worker:0 \(.*?\) reported", victim.output + culprit.output), victim.output


def test_a_victim_in_a_with_block_does_not_take_the_blame(tmp_path: Path) -> None:
    body = """
    import coordination_service as service

    with service.Agent.connect_from_env() as agent:
        dist.init_process_group("gloo", init_method="coordinator://")
        total()
        if agent.rank == 1:
            destroy_process_group()
            time.sleep(1.5)
            raise ValueError("bad batch")
        total()
    """
    victim, _ = as_open_mpi(2, script(tmp_path, PRELUDE, body))
    assert victim.status == 1 and re.search(r"worker:1 .*ValueError: bad batch", victim.output), victim.output
    assert not re.search(r"worker:0 \(.*?\) reported", victim.output), victim.output


def test_an_agent_that_the_script_made_first_is_used_and_ends_a_blocked_rank(tmp_path: Path) -> None:
    body = """
    import coordination_service as service

    agent = service.Agent.connect_from_env()
    dist.init_process_group("gloo", init_method="coordinator://")
    print("generation", agent.generation, "of", total())
    if agent.rank == 1:
        # A child keeps gloo's sockets open, so only the agent can tell rank 0.
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    total()
    """
    blocked, _ = as_open_mpi(2, script(tmp_path, PRELUDE, body))
    assert blocked.status == 1 and "generation 1 of 2" in blocked.output, blocked.output
    assert "worker:1" in blocked.last_line and "Traceback" not in blocked.output, blocked.output


def test_the_url_may_name_a_coordinator_and_clients_need_no_cluster(tmp_path: Path) -> None:
    body = """
    rank = int(os.environ["RANK"])
    for _ in range(2):
        dist.init_process_group("gloo")
        assert is_on_our_store() and total() == 2
        destroy_process_group()
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    dist.init_process_group("gloo", init_method=f"coordinator://{sys.argv[1]}", rank=rank, world_size=2)
    assert is_on_our_store() and total() == 2
    """
    with service.Coordinator(tasks=1, token="secret") as hub, service.Coordinator(tasks=2, token="secret") as named:
        shared = {"COORDINATOR_ADDRESS": hub.address, "COORDINATOR_TOKEN": "secret", "WORLD_SIZE": "2"}
        shared |= {"COORDINATOR_TORCH": "store", "COORDINATOR_TORCH_SCOPE": "round-7"}
        command = [*script(tmp_path, PRELUDE, body), named.address]
        ended = together(command, [environment(RANK=str(rank), **shared) for rank in range(2)])
        assert [each.status for each in ended] == [0, 0], ended
        assert (hub.generation, named.generation) == (0, 1)
        assert hub.store().count("round-7") == hub.store().count() > 0


def test_without_a_launcher_torch_is_left_alone_and_wrong_sizes_are_refused(tmp_path: Path) -> None:
    body = """
    assert "coordination_service.torch" not in sys.modules
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    assert handlers["env"].__module__ == "torch.distributed.rendezvous"
    try:
        dist.init_process_group("gloo", init_method="coordinator://", rank=0, world_size=2)
    except ValueError as error:
        print(error)
    dist.init_process_group("gloo", init_method="coordinator://")
    assert is_on_our_store() and total() == 1
    """
    [ended] = together(script(tmp_path, PRELUDE, body), [environment()])
    assert ended.status == 0 and "world_size is 2, but the job's size is 1" in ended.output, ended.output


def test_a_script_that_the_package_has_not_reached_runs_with_a_warning(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    assert not is_on_our_store() and total() == 1
    time.sleep(1.5)
    """
    ended = run("--torch -n 1", script(tmp_path, PRELUDE, body), TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert ended.status == 0 and "PyTorch's own store" in ended.output, ended.output


def test_a_rank_that_left_its_loop_early_is_named(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    for _ in range(2 - dist.get_rank()):
        total()
    destroy_process_group()
    """
    ended = run("--torch -n 2", script(tmp_path, PRELUDE, body))
    assert ended.last_line.endswith("worker:1 had stopped communicating first)"), ended.output


def test_a_script_can_save_after_ctrl_c(tmp_path: Path) -> None:
    body = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.init_process_group("gloo")
    try:
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)
    except KeyboardInterrupt:
        time.sleep(3)
        print("saved")
    """
    ended = run("--torch -n 1", script(tmp_path, PRELUDE, body))
    assert ended.status == 1 and "] saved" in ended.output, ended.output


def test_what_torchrun_scripts_expect_of_their_launcher(tmp_path: Path) -> None:
    body = """
    import ctypes, subprocess

    rank, master = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if sys.argv[1:] == ["child"]:
        print("a child read", dist.TCPStore(*master).get("of 1"), "and is", os.environ["WORLD_SIZE"])
        sys.exit()
    if sys.argv[1:] == ["inner"]:
        dist.init_process_group("gloo")
        print("an inner job of", total(), is_on_our_store())
        sys.exit()

    dist.init_process_group("gloo", init_method="tcp://%s:%d" % master, rank=rank, world_size=2)
    assert is_on_our_store() and total() == 2
    dist.TCPStore(*master, is_master=rank == 0).set(f"of {rank}", "shared")
    # This call holds the GIL until it has its reply.
    assert dist.distributed_c10d._get_default_store().queue_len("none") == 0
    destroy_process_group()
    if rank == 0:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        subprocess.run([sys.executable, "-m", "torch.distributed.run", "--standalone", __file__, "inner"], check=True)
    # As a library's own code may, this goes round every hook.
    ctypes.CDLL(None)._exit(0)
    """
    ended = run("--torch -n 2", script(tmp_path, PRELUDE, body))
    assert ended.status == 0, ended.output
    assert "a child read b'shared' and is 2" in ended.output and "an inner job of 1 False" in ended.output


def test_a_bare_exit_is_no_failure_under_another_launcher(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo", init_method="coordinator://")
    store = dist.distributed_c10d._get_default_store()
    total()
    if dist.get_rank() == 1:
        store.set("last", "word")
        os._exit(0)
    time.sleep(2)
    assert store.get("last") == b"word"
    """
    ended = as_open_mpi(2, script(tmp_path, PRELUDE, body))
    assert [each.status for each in ended] == [0, 0], ended


def test_a_survivor_saves_with_its_loader_after_its_peer_is_killed(tmp_path: Path) -> None:
    body = """
    import multiprocessing, subprocess

    dist.init_process_group("gloo")
    notices = []
    signal.signal(signal.SIGTERM, lambda *_: notices.append(1))
    batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
    next(batches), total()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    while not notices:
        time.sleep(0.01)
    # Slurm may signal the workers too.
    subprocess.run(["sh", "-c", f"kill {multiprocessing.active_children()[0].pid}"], check=True)
    time.sleep(3)
    print("saved after", [next(batches) for _ in range(9)][-1].item())
    """
    ended = run("--torch -n 2", script(tmp_path, PRELUDE, body))
    assert "saved after 9" in ended.output and "worker:1" in ended.last_line, ended.output


def test_a_breakpoint_on_one_rank_reads_a_pipe(tmp_path: Path) -> None:
    body = """
    dist.init_process_group("gloo")
    answer = 40 + dist.get_rank()
    dist.breakpoint(1)
    """
    command = [COORDINATOR, "torchrun", "--nproc-per-node", "2", script(tmp_path, PRELUDE, body)[1]]
    typed = "up\np answer + 1000\nc\n"
    ended = subprocess.run(command, input=typed, env=environment(), capture_output=True, text=True, timeout=LIMIT)
    assert ended.returncode == 0 and "1041" in ended.stdout, ended


def test_a_wrapper_may_fall_back_and_a_script_may_become_another_program(tmp_path: Path) -> None:
    body = """
    if __name__ == "__main__":
        dist.init_process_group("gloo")
        if sys.argv[1] == "first":
            destroy_process_group()
            raise MemoryError
        os.execvp("sh", ["sh", "-c", "sleep 2; echo evaluated"])
    """
    words = " ".join(map(str, script(tmp_path, PRELUDE, body)))
    ended = run("--torch -n 1", ["sh", "-c", f"{words} first || {words} second"])
    assert ended.status == 0 and "evaluated" in ended.output, ended.output


def test_a_fork_servers_loader_ends_with_its_task(tmp_path: Path) -> None:
    body = """
    if __name__ == "__main__":
        options = {"num_workers": 1, "multiprocessing_context": "forkserver", "persistent_workers": True}
        loader = torch.utils.data.DataLoader(range(3), **options)
        print("read", len(list(loader)))
    """
    ended = run("--torch -n 1", script(tmp_path, PRELUDE, body))
    assert ended.status == 0 and "read 3" in ended.output, ended.output


def test_a_crash_in_native_code_leaves_its_python_stack(tmp_path: Path) -> None:
    body = """
    import ctypes
    def my_kernel():
        ctypes.string_at(0)
    my_kernel()
    """
    ended = run("--torch -n 1", script(tmp_path, body))
    assert "in my_kernel" in ended.output and "SIGSEGV" in ended.last_line, ended.output
