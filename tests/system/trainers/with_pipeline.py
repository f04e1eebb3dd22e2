"""Trains a pipeline with a stage on each rank. The first takes a long break where the others would save."""

import time

import progress
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B


def main() -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    layer = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    schedule = Schedule1F1B(PipelineStage(layer, rank, size, torch.device("cpu")), 4, torch.nn.functional.mse_loss)
    for step in range(1, progress.STEPS + 1):
        inputs = [torch.randn(8, 8)] if rank == 0 else []
        schedule.step(*inputs, target=torch.zeros(8, 8) if rank == size - 1 else None)
        optimizer.step()
        optimizer.zero_grad()
        progress.end_step(step, layer.parameters())
        if rank == 0 and step % progress.SAVE_EVERY == 0:
            time.sleep(12)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
