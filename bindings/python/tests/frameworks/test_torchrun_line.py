"""`coordinator torchrun` beside the installed torchrun, on the same command lines."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from jobs import COORDINATOR, LIMIT, environment
from torch.distributed.run import get_args_parser

OURS, THEIRS = [COORDINATOR, "torchrun"], [sys.executable, "-m", "torch.distributed.run"]
FLAGS = {flag: action for action in get_args_parser()._actions for flag in action.option_strings}

# Only the store's address, and whether a launcher serves it, may differ.
SEEN = """
import os, sys
names = [name for name in os.environ if name.endswith(("RANK", "WORLD_SIZE")) and not name.startswith("COORDINATOR")]
names += ["ROLE_NAME", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "TORCH_NCCL_ASYNC_ERROR_HANDLING"]
names += ["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS", "TORCHELASTIC_SIGNALS_TO_HANDLE"]
names += ["TORCHELASTIC_RUN_ID"] * ("--with-id" in sys.argv)
seen = {name: os.environ.get(name) for name in sorted(names)}
sys.stdout.write(f"{__name__} {sys.executable} {sys.argv[1:]} {sys.stdout.write_through} {seen}\\n")
"""


@pytest.mark.parametrize("flag", FLAGS)
def test_every_flag_is_known_and_takes_as_many_values(flag: str) -> None:
    words = [flag] if FLAGS[flag].nargs == 0 else [flag, "-1"]
    ended = subprocess.run([*OURS, *words, "--help"], capture_output=True, text=True, timeout=LIMIT)
    assert ended.returncode == 0 and ended.stdout.startswith("Take torchrun's"), ended


def what_ranks_see(launcher: list[str], hosts: list[str], directory: Path, variables: dict[str, str]) -> list[str]:
    """What each host has printed, and then the files of its logs."""
    directory.mkdir()
    (directory / "seen.py").write_text(SEEN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])

    def host(line: str) -> list[str]:
        command = [*launcher, *line.replace("PORT", port).split()]
        ended = subprocess.run(command, cwd=directory, env=environment(**variables), capture_output=True, timeout=LIMIT)
        assert ended.returncode == 0, ended
        return sorted(ended.stdout.decode().splitlines())

    with ThreadPoolExecutor() as pool:
        # One line does not say which of the hosts that share it is which.
        printed = sorted(
            f"{hosts.index(line)}: {lines}" for line, lines in zip(hosts, pool.map(host, hosts), strict=True)
        )
    logs = [path for path in directory.glob("logs/*/attempt_0/**/*.log") if path.stat().st_size]
    return printed + sorted(f"{path.parts[-2:]}: {sorted(path.read_text().splitlines())}" for path in logs)


STATIC = "--nnodes 2 --master_addr 127.0.0.1 --master_port PORT"
C10D = "--nnodes=2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:PORT --rdzv_id=job7 --local-addr 127.0.0.1"
LOGS = "--log-dir logs -r 1:1 --tee 2:3,3:1 --local-ranks-filter 0,1,2 --duplicate-stdout-filters main,other"


@pytest.mark.parametrize(
    ("hosts", "variables"),
    [
        (["--standalone --nproc_per_node cpu --max-restarts 3 seen.py --lr 1 ${local_rank}"], {}),
        (["--virtual-local-rank -m seen"], {"PET_NPROC_PER_NODE": "2", "CUDA_VISIBLE_DEVICES": "3,5"}),
        (
            [
                f"{STATIC} --node_rank 1 --role a seen.py --with-id other",
                f"{STATIC} --role b --nproc-per-node 2 --signals-to-handle SIGTERM seen.py --with-id",
            ],
            {},
        ),
        ([f"{C10D} --nproc-per-node 2 seen.py --with-id"] * 2, {"OMP_NUM_THREADS": "4"}),
        ([f"--nproc-per-node 4 {LOGS} seen.py"], {}),
        (["--tee 3 --role r seen.py"], {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<$rank ${role_name}>"}),
    ],
    ids=["standalone", "module", "static", "c10d", "logs", "prefix"],
)
def test_ranks_see_the_same_under_both(tmp_path: Path, hosts: list[str], variables: dict[str, str]) -> None:
    theirs = what_ranks_see(THEIRS, hosts, tmp_path / "theirs", variables)
    assert all("__main__" in seen for seen in theirs)
    assert what_ranks_see(OURS, hosts, tmp_path / "ours", variables) == theirs
