"""An ordinary torchrun script, which knows nothing of the coordinator. It fits a line with DDP on gloo.

torchrun --nproc-per-node 4 examples/ddp.py
coordinator torchrun --nproc-per-node 4 examples/ddp.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def train(steps: int, bad_rank: int | None) -> None:
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    line = torch.nn.Linear(1, 1)
    model = DistributedDataParallel(line)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        if rank == bad_rank and step == steps // 2:
            raise ValueError("bad batch")
        inputs = torch.randn(32, 1)
        loss = torch.nn.functional.mse_loss(model(inputs), 3 * inputs + 2)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    print(f"rank {rank} of {dist.get_world_size()}: y = {line.weight.item():.2f} x + {line.bias.item():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Fits a line with DDP on gloo.")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--fail", type=int, metavar="RANK", help="make this rank raise half-way")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        train(arguments.steps, arguments.fail)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
