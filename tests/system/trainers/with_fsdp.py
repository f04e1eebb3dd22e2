"""Trains with FSDP2, and checkpoints from a background process. It takes a directory for checkpoints."""

import sys
from pathlib import Path

import progress
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main(directory: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters())
    # A save runs beside the training's collectives, so it needs a group of its own.
    savers = dist.new_group()

    def state() -> dict[str, object]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # The metadata is written last.
    done = max((int(path.parent.name) for path in directory.glob("*/.metadata")), default=0)
    if done:
        saved = state()
        dcp.load(saved, checkpoint_id=directory / str(done))
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    saving = None
    for step in range(done + 1, progress.STEPS + 1):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(2, 4)
        torch.nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving:
            saving.result()
        progress.end_step(step, [weight.full_tensor() for weight in model.parameters()])
        if step % progress.SAVE_EVERY == 0:
            saving = dcp.async_save(
                state(),
                checkpoint_id=directory / str(step),
                process_group=savers,
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            )
    if saving:
        saving.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
