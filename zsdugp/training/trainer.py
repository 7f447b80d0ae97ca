"""The training loop, its loss and its checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from zsdugp.networks.optimizer import MuonOptimizer
from zsdugp.networks.unrolled import UnrolledNetwork, run_cascades, start_solve
from zsdugp.operators.filters import compute_power
from zsdugp.training.scans import Batch, BatchSpec, simulate_batch

T = TypeVar("T")

# The steps cycle through these. Sizes differ, so that the network cannot learn the distance between aliases.
GPU_BATCH_SPECS = (
    BatchSpec(32, (128, 128), 12),
    BatchSpec(32, (128, 128), 1),
    BatchSpec(28, (192, 96), 12),
    BatchSpec(10, (128, 128), 1, contrast_count=3),
    BatchSpec(32, (96, 160), 8),
    BatchSpec(6, (128, 128), 12, contrast_count=5, pattern="plane"),
    BatchSpec(32, (160, 104), 16),
    BatchSpec(40, (104, 128), 1),
    BatchSpec(16, (144, 112), 12, set_count=2),
    BatchSpec(8, (112, 112), 1, contrast_count=5),
    BatchSpec(32, (120, 128), 12, pattern="plane"),
    BatchSpec(16, (136, 112), 12, contrast_count=2),
)
CPU_BATCH_SPECS = (
    BatchSpec(4, (96, 40), 8),
    BatchSpec(4, (96, 40), 1),
    BatchSpec(3, (128, 40), 12),
    BatchSpec(2, (80, 40), 1, contrast_count=3),
    BatchSpec(4, (112, 40), 12),
    BatchSpec(1, (64, 64), 12, contrast_count=5, pattern="plane"),
    BatchSpec(3, (128, 40), 8),
    BatchSpec(4, (112, 40), 1),
    BatchSpec(2, (112, 40), 12, set_count=2),
    BatchSpec(1, (88, 48), 1, contrast_count=5),
    BatchSpec(4, (104, 40), 12),
    BatchSpec(3, (72, 72), 12, pattern="plane"),
    BatchSpec(4, (96, 40), 1),
    BatchSpec(2, (104, 40), 12, contrast_count=2),
)


@dataclass(frozen=True)
class LossConstants:
    """All values are empirical."""

    magnitude_fraction: float = 0.6  # the weight of the magnitude error; the remainder is that of the complex error
    # The loss saturates at an error power of this fraction of the signal power, plus this many noise variances.
    relative_floor: float = 1e-4
    absolute_floor: float = 0.03


CONSTANTS = LossConstants()


def compute_loss(image: Tensor, batch: Batch) -> Tensor:
    """Return the mean log NRMSE of `image` (example, channel, 1, y, x), weighted by `batch.loss_weights`."""
    set_count = batch.scan.encoding.maps.shape[1]

    def sum_power(channels: Tensor) -> Tensor:
        return compute_power(channels).unflatten(1, (-1, set_count)).sum(2)

    true_power = sum_power(batch.truth)
    magnitude_error = ((sum_power(image) + 1e-3).sqrt() - (true_power + 1e-3).sqrt()).square()
    error = torch.lerp(sum_power(image - batch.truth), magnitude_error, CONSTANTS.magnitude_fraction)
    error, signal = (error * batch.loss_weights).mean((2, 3, 4)), true_power.mean((2, 3, 4))
    return 0.5 * ((error + CONSTANTS.absolute_floor) / (signal + 1) + CONSTANTS.relative_floor).log().mean()


class Trainer:
    """Trains `network` in place on `device`.

    On a GPU, steps replay as CUDA graphs in bfloat16, while a second stream simulates the next batch.
    """

    def __init__(self, network: UnrolledNetwork, device: torch.device) -> None:
        self.network, self.optimizer, self.step_count = network, MuonOptimizer(network.named_parameters()), 0
        self._specs, self._device = GPU_BATCH_SPECS if device.type == "cuda" else CPU_BATCH_SPECS, device
        self._learning_rate = torch.zeros((), device=device)
        # For each spec: the sum of the losses since `pop_losses`, and their count.
        self._loss_sums = torch.zeros(len(self._specs), 2, device=device)
        self._graphs: list[tuple[torch.cuda.CUDAGraph, torch.cuda.CUDAGraph, Batch]] = []

    def run_steps(self, learning_rates: Sequence[float], seed: int) -> None:
        """Take one step for each of `learning_rates`. The examples depend on `seed` and on `step_count`."""
        if self._device.type == "cuda" and not self._graphs:
            self._record_graphs()
        torch.manual_seed(seed * 2**22 + self.step_count)
        for learning_rate in learning_rates:
            index = self.step_count % len(self._specs)
            self._learning_rate.fill_(learning_rate)
            if self._graphs:
                self._replay_step(index)
            else:
                self._train_on_batch(simulate_batch(self._specs[index], self._device), index)
            self.step_count += 1

    def pop_losses(self) -> Tensor:
        """Return the geometric mean NRMSE (spec,) since the last call: a validation error, as no example repeats."""
        losses = (self._loss_sums[:, 0] / self._loss_sums[:, 1]).exp().cpu()
        self._loss_sums.zero_()
        return losses

    def save_checkpoint(self, path: Path) -> None:
        """Write the network, the optimiser state and the step count to `path` atomically."""
        partial_path = path.with_name(f"{path.name}.partial")
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state, "step_count": self.step_count}
        torch.save(state, partial_path)
        partial_path.replace(path)

    def load_checkpoint(self, path: Path) -> None:
        """Resume from the file at `path` that `save_checkpoint` wrote."""
        state = torch.load(path, map_location=self._device, weights_only=True)
        self.network.load_state_dict(state["network"])
        self.optimizer.state, self.step_count = state["optimizer"], state["step_count"]

    def _train_on_batch(self, batch: Batch, index: int) -> None:
        autocast = torch.autocast(self._device.type, torch.bfloat16, self._device.type == "cuda", cache_enabled=False)
        # A copy of the scan has no cached properties, which a CUDA graph would reuse for every later batch.
        state = run_cascades(map(autocast, self.network.cascades), start_solve(replace(batch.scan)))
        loss = compute_loss(state.image, batch)
        gradients = torch.autograd.grad(loss, self.optimizer.parameters, materialize_grads=True)
        self.optimizer.step(gradients, self._learning_rate)
        self._loss_sums[index].add_(torch.stack([loss.detach().nan_to_num(0), loss.isfinite().float()]))

    def _record_graphs(self) -> None:
        self._simulation_stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._learning_rate.zero_()
        for index, spec in enumerate(self._specs):
            simulation, batch = _record_graph(partial(simulate_batch, spec, self._device), None)
            simulation.replay()
            self._graphs.append(
                (simulation, _record_graph(partial(self._train_on_batch, batch, index), pool)[0], batch)
            )

    def _replay_step(self, index: int) -> None:
        stream = torch.cuda.current_stream()
        stream.wait_stream(self._simulation_stream)
        self._simulation_stream.wait_stream(stream)
        with torch.cuda.stream(self._simulation_stream):
            self._graphs[(index + 1) % len(self._graphs)][0].replay()
        self._graphs[index][1].replay()


def _record_graph(function: Callable[[], T], pool: object) -> tuple[torch.cuda.CUDAGraph, T]:
    """The first call creates the FFT plans, which cannot be done while recording."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):  # type: ignore[arg-type]
        return graph, function()
