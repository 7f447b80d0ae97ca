"""AdamW. Constructing any `torch.optim` optimiser imports torch's compiler, which takes as long as a whole fit."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zsdugp.backend.device import upload_tensor

# The defaults of `torch.optim.AdamW`.
_MOMENTUM_DECAY = 0.9
_VARIANCE_DECAY = 0.999
_WEIGHT_DECAY = 0.01
_EPSILON = 1e-8


class Adam:
    """Follows `torch.optim.AdamW` with its default settings, for the kernels `weights` (output, input, y, x).

    It moves the kernels into one channels-last buffer, so that a step updates them all at once. `amsgrad` divides by
    the running maximum of the variance.
    """

    def __init__(self, weights: list[Tensor], amsgrad: bool = False) -> None:
        self.weights, self.values = weights, _concatenate_kernels([weight.detach() for weight in weights])
        for weight, part in zip(weights, self.values.split([weight.numel() for weight in weights]), strict=True):
            weight.data = part.view(weight.movedim(1, -1).shape).movedim(-1, 1)
        self.momentum, self.variance = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self.max_variance = torch.zeros_like(self.values) if amsgrad else None
        self.step_count = 0

    def plan_steps(self, learning_rates: Sequence[float]) -> Tensor:
        """Return the factors (step, 3) of one step for each of `learning_rates`. All those steps must then be taken."""
        factors = []
        for rate in learning_rates:
            self.step_count += 1
            std_correction = (1 - _VARIANCE_DECAY**self.step_count) ** 0.5
            step_size = rate * std_correction / (1 - _MOMENTUM_DECAY**self.step_count)
            factors.append([1 - rate * _WEIGHT_DECAY, -step_size, _EPSILON * std_correction])
        return upload_tensor(torch.tensor(factors, dtype=self.values.dtype), self.values.device)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], factors: Tensor) -> None:
        """Apply `gradients`, one for each kernel, with `factors`, the next row of `plan_steps`."""
        decay, step_size, epsilon = factors
        gradient = _concatenate_kernels(gradients)
        self.momentum.lerp_(gradient, 1 - _MOMENTUM_DECAY)
        self.variance.lerp_(gradient.square_(), 1 - _VARIANCE_DECAY)
        variance = self.variance if self.max_variance is None else self.max_variance.clamp_(min=self.variance)
        self.values.mul_(decay).addcmul_(self.momentum / variance.sqrt().add_(epsilon), step_size)


def _concatenate_kernels(kernels: Sequence[Tensor]) -> Tensor:
    return torch.cat([kernel.movedim(1, -1).flatten() for kernel in kernels])
