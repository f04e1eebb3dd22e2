"""Trains a tiny GPT-2 with Hugging Face's Trainer. It takes a directory for checkpoints."""

import os
import sys
from typing import Any

import progress
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Report(TrainerCallback):
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: Any, **others: Any) -> None:
        progress.end_step(state.global_step, others["model"].parameters())


def main(directory: str) -> None:
    os.makedirs(directory, exist_ok=True)
    texts = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0))
    # Only DDP makes the ranks' weights equal.
    torch.manual_seed(int(os.environ["RANK"]))
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    trainer = Trainer(
        model=GPT2LMHeadModel(config),
        args=TrainingArguments(
            output_dir=directory,
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=2,
            max_steps=progress.STEPS,
            save_steps=progress.SAVE_EVERY,
        ),
        train_dataset=[{"input_ids": text, "labels": text} for text in texts],
        callbacks=[Report()],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(directory))


if __name__ == "__main__":
    main(sys.argv[1])
