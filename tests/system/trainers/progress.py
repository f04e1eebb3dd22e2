"""What the trainers share: their schedule, their report of a step, and a crash on request."""

import hashlib
import os
import signal
from collections.abc import Iterable

import torch

STEPS = int(os.environ.get("STEPS", "12"))
SAVE_EVERY = int(os.environ.get("SAVE_EVERY", "4"))
# Past a checkpoint, so that some steps are trained twice.
CRASH_AFTER = 6


def end_step(step: int, weights: Iterable[torch.Tensor]) -> None:
    """CRASH=RANK:HOW ends that rank, in the first attempt only."""
    rank = torch.distributed.get_rank()
    digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in weights))
    print(f"rank {rank} trained step {step} to weights {digest.hexdigest()[:16]}", flush=True)

    victim, _, how = os.environ.get("CRASH", "").partition(":")
    if (victim, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) != (str(rank), CRASH_AFTER, "0"):
        return
    print(f"rank {rank} crashes", flush=True)
    if how == "raise":
        raise ValueError("bad batch")
    if how == "exit":
        os._exit(3)
    signal.raise_signal(signal.Signals[how])
