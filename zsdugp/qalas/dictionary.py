"""Voxelwise QALAS fit: a match to a coarse dictionary, refined by Gauss-Newton steps to continuous values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.backend.device import get_batch_size
from zsdugp.config.qalas_protocol import QalasProtocol
from zsdugp.qalas.signal import compute_qalas_signals


@dataclass(frozen=True)
class DictionaryConstants:
    """Empirical. The parameters of a tissue are log T1, log T2 (both in ms) and the inversion efficiency."""

    # The minimum, the maximum and the entry count of each parameter.
    parameter_grids: tuple[tuple[float, float, int], ...] = (
        (math.log(100), math.log(5000), 24),
        (math.log(10), math.log(2500), 14),
        (0.5, 1.0, 7),
    )
    max_step_count: int = 16
    # In units of the parameters.
    finite_difference: float = 3e-3
    min_step: float = 1e-3  # a voxel has converged after a step no longer than this
    max_step: float = 0.4


CONSTANTS = DictionaryConstants()


class QalasDictionary:
    """Normalised signals of `protocol` on a grid of tissue parameters (3, entry), on `device`."""

    def __init__(self, protocol: QalasProtocol, device: torch.device) -> None:
        self.protocol = protocol
        axes = (torch.linspace(*grid, device=device) for grid in CONSTANTS.parameter_grids)
        self.parameters = torch.cartesian_prod(*axes).T
        self.lower_bounds, self.upper_bounds = self.parameters.aminmax(dim=1, keepdim=True)
        self.entries = _normalise_signals(self._compute_signals(self.parameters, torch.ones((), device=device)))

    def fit_voxels(self, signals: Tensor, b1: Tensor) -> Tensor:
        """Return T1 and T2 in ms, proton density and inversion efficiency, as (4, voxel).

        `signals` is real and signed (train, voxel). `b1` (voxel,) is the flip angle relative to the nominal one.
        """
        target = _normalise_signals(signals)
        batch_size = 8 * get_batch_size(signals.device, self.entries.shape[1])
        best_entries = torch.cat([(batch @ self.entries).argmax(1) for batch in target.T.split(batch_size)])
        parameters = self.parameters[:, best_entries]
        active = torch.arange(len(b1), device=b1.device)
        for _ in range(CONSTANTS.max_step_count):
            previous = parameters[:, active]
            parameters[:, active] = refined = self._refine_parameters(previous, target[:, active], b1[active])
            active = active[(refined - previous).abs().amax(0) > CONSTANTS.min_step]
        model = self._compute_signals(parameters, b1)
        density = (model * signals).sum(0) / model.square().sum(0)
        return torch.stack([parameters[0].exp(), parameters[1].exp(), density.clamp_min(0), parameters[2]])

    def _refine_parameters(self, parameters: Tensor, target: Tensor, b1: Tensor) -> Tensor:
        """Return `parameters` (3, voxel) after one Gauss-Newton step. Those at an active bound stay fixed."""
        identity = torch.eye(3, device=parameters.device)
        perturbed = parameters[:, None] + CONSTANTS.finite_difference * identity[..., None]
        models = _normalise_signals(self._compute_signals(torch.cat([parameters[:, None], perturbed], 1), b1))
        jacobian = (models[:, 1:] - models[:, :1]) / CONSTANTS.finite_difference
        descent = (jacobian * (target - models[:, 0])[:, None]).sum(0)
        is_free = torch.where(descent > 0, parameters < self.upper_bounds, parameters > self.lower_bounds)
        jacobian = jacobian * is_free
        hessian = (jacobian[:, :, None] * jacobian[:, None]).sum(0).movedim(-1, 0) + 1e-6 * identity
        step = torch.linalg.solve_ex(hessian, (descent * is_free).T).result.T
        step = step * (CONSTANTS.max_step / step.abs().amax(0).clamp_min(CONSTANTS.max_step))
        return (parameters + step).clamp(self.lower_bounds, self.upper_bounds)

    def _compute_signals(self, parameters: Tensor, b1: Tensor) -> Tensor:
        return compute_qalas_signals(self.protocol, parameters[0].exp(), parameters[1].exp(), parameters[2], b1)


def _normalise_signals(signals: Tensor) -> Tensor:
    return signals * signals.square().sum(0).clamp_min(1e-30).rsqrt()
