"""Muon (Jordan et al., 2024) for hidden kernels and Adam for the other parameters, in steps that a CUDA graph records.

`torch.optim` imports torch's compiler, which takes longer than a whole zero-shot fit.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class MuonConstants:
    """Dimensionless. The Newton-Schulz values are the published ones, and the others are empirical."""

    momentum_decay: float = 0.93
    variance_decay: float = 0.98
    weight_decay: float = 0.03
    adam_rate_ratio: float = 0.125  # Adam's learning rate over Muon's
    # The odd polynomial whose iteration maps singular values to about 1.
    newton_schulz_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    newton_schulz_iteration_count: int = 5


CONSTANTS = MuonConstants()


class MuonOptimizer:
    """Updates `named_parameters` in place. Those of one shape are stacked, which reduces the kernel launches."""

    def __init__(self, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
        self.parameters: list[Tensor] = []
        self._groups: dict[tuple[bool, torch.Size], list[int]] = defaultdict(list)
        for index, (name, parameter) in enumerate(named_parameters):
            self.parameters.append(parameter)
            self._groups[parameter.ndim == 4 and "head" not in name, parameter.shape].append(index)
        device = self.parameters[0].device
        self.state = {"step_count": torch.zeros((), device=device)}
        for group_index, ((is_hidden, shape), indices) in enumerate(self._groups.items()):
            for name in ("momentum",) if is_hidden else ("momentum", "variance"):
                self.state[f"{name}{group_index}"] = torch.zeros(len(indices), *shape, device=device)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: Tensor | float) -> None:
        """Apply `gradients`, one per parameter and clipped to a total norm of 1. Non-finite values count as zero."""
        stacks = [torch.stack([gradients[index] for index in indices]) for indices in self._groups.values()]
        scale = 1 / torch.stack([stack.norm() for stack in stacks]).norm().clamp_min(1)
        momentum_decay, variance_decay = CONSTANTS.momentum_decay, CONSTANTS.variance_decay
        step_count = self.state["step_count"].add_(1)
        for group_index, ((is_hidden, _), indices) in enumerate(self._groups.items()):
            gradient = (stacks[group_index] * scale).nan_to_num_(0, 0, 0)
            parameters = [self.parameters[index] for index in indices]
            momentum = self.state[f"momentum{group_index}"].lerp_(gradient, 1 - momentum_decay)
            if is_hidden:
                direction = _orthogonalise_matrices(gradient.lerp(momentum, momentum_decay).flatten(2)).view(
                    momentum.shape
                )
                direction = direction.add(torch.stack(parameters), alpha=CONSTANTS.weight_decay)
            else:
                variance = self.state[f"variance{group_index}"].lerp_(gradient.square(), 1 - variance_decay)
                deviation = (variance / (1 - variance_decay**step_count)).sqrt() + 1e-9
                direction = momentum / deviation * (CONSTANTS.adam_rate_ratio / (1 - momentum_decay**step_count))
            for parameter, update in zip(parameters, direction * learning_rate, strict=True):
                parameter.sub_(update)


def _orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Return (matrix, row, column) with the singular vectors of `matrices` and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise_matrices(matrices.mT).mT.contiguous()
    linear, cubic, quintic = CONSTANTS.newton_schulz_coefficients
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(CONSTANTS.newton_schulz_iteration_count):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
