"""Tasks for status_page.py, which kills them. Their threads are kept out of its process.

status_tasks.py stand   reads [[RANK, HOST, "barrier" | "get" | "idle", NAME], ...] from standard input
status_tasks.py step    is one task of `coordinator run`, and worker:2 is slow
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
import client  # noqa: E402

ADDRESS = os.environ["COORDINATOR_ADDRESS"]
with open(os.environ["COORDINATOR_TOKEN_FILE"]) as file:
    TOKEN = file.read().strip()
client.TIMEOUT = (600_000_000).to_bytes(8, "big")


def stand(rank: int | str, action: str, name: str) -> None:
    job, _, index = str(rank).rpartition(":")
    with suppress(OSError, RuntimeError):
        task = client.Client(ADDRESS, int(index), TOKEN, job=job or "worker")
        if action == "barrier":
            task.round(name, client.BARRIER)
        elif action == "get":
            task.get(name)


def step(rank: int) -> None:
    with suppress(OSError, RuntimeError):
        task = client.Client(ADDRESS, rank, TOKEN)
        while True:
            time.sleep(0.3 if rank == 2 else 0.05)
            task.round("step", client.BARRIER)
    os._exit(1)


if sys.argv[1] == "step":
    step(int(os.environ["COORDINATOR_TASK"].rpartition(":")[2]))
# Each task's thread is named after the host that it pretends to be on.
socket.gethostname = lambda: threading.current_thread().name
for rank, host, action, name in json.load(sys.stdin):
    threading.Thread(target=stand, name=host, args=(rank, action, name)).start()
time.sleep(600)
os._exit(1)
