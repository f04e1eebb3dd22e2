"""The launchers that the benchmarks compare. Each takes torchrun's flags."""

import os
import sys
from pathlib import Path

BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}


def launchers() -> dict[str, list[str]]:
    """NVIDIA's is among them if `nvidia-resiliency-ext` is installed."""
    found = {
        "coordinator": [str(BIN / "coordinator"), "torchrun"],
        "torchrun": [sys.executable, "-m", "torch.distributed.run"],
    }
    if (BIN / "ft_launcher").exists():
        found["ft_launcher"] = [str(BIN / "ft_launcher"), "--ignore-missing-fault-tol-cfg"]
    return found
