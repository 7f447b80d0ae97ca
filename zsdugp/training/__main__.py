"""`python -m zsdugp.training`: train the initial weights on procedural shapes."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from zsdugp.backend.device import select_device
from zsdugp.networks.unrolled import UnrolledNetwork
from zsdugp.networks.weights import build_network, flatten_weights, load_weights
from zsdugp.training.trainer import Trainer

# Empirical. The learning rate rises linearly over this many steps, and falls linearly over this last fraction of them.
_WARM_UP_STEP_COUNT, _DECAY_FRACTION = 100, 0.75


def train_weights(
    directory: Annotated[Path, typer.Argument(help="Receives weights.npy, and checkpoint.pt, which a rerun resumes.")],
    steps: Annotated[int, typer.Option(min=1, help="Total step count of the schedule.")],
    seed: Annotated[int, typer.Option(min=0, max=1000, help="Seed of the initial weights and of the examples.")] = 0,
    start: Annotated[Path | None, typer.Option(exists=True, help="A weights.npy to start from.")] = None,
    learning_rate: Annotated[float, typer.Option(min=0, help="Peak learning rate.")] = 0.006,
    checkpoint_interval: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 600,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Train the unrolled network on procedural shapes."""
    torch_device = select_device(device)
    if torch_device.type == "cuda":
        torch.cuda.set_device(torch_device.index or 0)
        torch.set_float32_matmul_precision("high")
    torch.set_flush_denormal(True)  # the tails of the shapes' edges would slow a CPU severalfold
    torch.manual_seed(seed)
    weights = flatten_weights(UnrolledNetwork.from_random_weights()) if start is None else load_weights(start)
    network = build_network(weights, torch_device)
    trainer, checkpoint_path = Trainer(network, torch_device), directory / "checkpoint.pt"
    directory.mkdir(parents=True, exist_ok=True)
    if checkpoint_path.exists():
        trainer.load_checkpoint(checkpoint_path)
    start_time = time.monotonic()
    while trainer.step_count < steps:
        indices = range(trainer.step_count, min(trainer.step_count + checkpoint_interval, steps))
        factors = [
            min((index + 1) / _WARM_UP_STEP_COUNT, 1, (1 - index / steps) / _DECAY_FRACTION) for index in indices
        ]
        trainer.run_steps([learning_rate * factor for factor in factors], seed)
        losses = " ".join(f"{loss:.4f}" for loss in trainer.pop_losses())
        trainer.save_checkpoint(checkpoint_path)
        np.save(directory / "weights.npy", flatten_weights(network).numpy())
        print(f"step {trainer.step_count}, {time.monotonic() - start_time:.0f} s, NRMSE {losses}", flush=True)


if __name__ == "__main__":
    typer.run(train_weights)
