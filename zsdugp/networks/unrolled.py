"""The unrolled, phase-constrained solve: eq. 8 of the paper, with a prior that a CNN sets in each cascade."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zsdugp.networks.cascade import Cascade
from zsdugp.networks.features import FeatureExtractor, NetworkInput
from zsdugp.networks.region import WHOLE_PLANE, find_signal_region
from zsdugp.operators.solver import solve_cg_with_residual

# Empirical. The early cascades only initialise the later ones, and gain little from more feature maps.
_HIDDEN_WIDTHS = (8, 16, 16, 32, 48, 48)
CASCADE_COUNT = len(_HIDDEN_WIDTHS)


@dataclass(frozen=True)
class UnrolledConstants:
    """Empirical, dimensionless values, with which the shipped weights were trained."""

    initial_iteration_count: int = 5  # of CG, for the initial SENSE estimate
    initial_tikhonov_weight: float = 0.03
    training_iteration_count: int = 3  # of CG, in each cascade
    excluded_weight: float = 20  # of the zero-mean prior outside the signal region; about what a cascade sets there
    max_log_weight: float = 5  # bounds the logarithm of the weights that a cascade predicts


CONSTANTS = UnrolledConstants()


class SolveState(NamedTuple):
    """The state between cascades. Images are complex (slice, channel, z, y, x), in noise standard deviations."""

    scan: NetworkInput
    extractor: FeatureExtractor
    iteration_count: int  # of conjugate gradients, in each cascade
    image: Tensor
    residual: Tensor  # A^H (y - A image)
    hidden: Tensor | None = None  # the state of the last cascade


class UnrolledNetwork(nn.Module):
    """The cascades, with uninitialised weights. Use `weights.build_network` or `from_random_weights`."""

    def __init__(self) -> None:
        super().__init__()
        self.cascades = nn.ModuleList(map(Cascade, _HIDDEN_WIDTHS))
        self.to(memory_format=torch.channels_last)

    @classmethod
    def from_random_weights(cls) -> UnrolledNetwork:
        """Return an untrained network, drawn from torch's global generator."""
        network = cls()
        for cascade in network.cascades:
            cascade.initialise_weights()  # type: ignore[operator]
        return network

    def forward(self, scan: NetworkInput) -> SolveState:
        """Return the state after all cascades have run on `scan`."""
        return run_cascades(self.cascades, start_solve(scan))


@torch.no_grad()
def start_solve(
    scan: NetworkInput, iteration_count: int = CONSTANTS.training_iteration_count, skips_background: bool = False
) -> SolveState:
    """Return the regularised SENSE estimate of `scan`. Each later cascade runs `iteration_count` CG iterations.

    With `skips_background`, the cascades process only the bounding box of the signal.
    """
    weight, phase = CONSTANTS.initial_tikhonov_weight + scan.background_weight, torch.ones_like(scan.zero_filled)
    system = _DataConsistency(scan, phase, (weight, weight), scan.zero_filled)
    cg_arguments = system.get_cg_arguments(CONSTANTS.initial_iteration_count)
    image, residual = system.to_images(*solve_cg_with_residual(*cg_arguments))
    region = WHOLE_PLANE
    if skips_background:
        region = find_signal_region(scan.background_mask, residual, scan.encoding.normal_diagonal)
    return SolveState(scan, FeatureExtractor(scan, image, region), iteration_count, image, residual)


def run_cascades(cascades: Iterable[Callable[..., tuple[Tensor, Tensor]]], state: SolveState) -> SolveState:
    """Return `state` after `cascades`. Each predicts a Gaussian prior, under which CG then fits the data."""
    for cascade in cascades:
        prior_mean, hidden, system = _predict_prior(cascade, state)
        change, residual = system.to_images(*solve_cg_with_residual(*system.get_cg_arguments(state.iteration_count)))
        state = state._replace(image=prior_mean + change, residual=residual, hidden=hidden)
        del prior_mean, system, change
    return state


def _predict_prior(
    cascade: Callable[..., tuple[Tensor, Tensor]], state: SolveState
) -> tuple[Tensor, Tensor, _DataConsistency]:
    """Return the prior's mean, the cascade's hidden state, and the system for the deviation from that mean."""
    scan, extractor, shape, planes = state.scan, state.extractor, state.image.shape, state.image.flatten(0, 2)
    phase = extractor.estimate_phase(planes)
    features = extractor.extract_features(planes, state.residual.flatten(0, 2), phase)
    output, hidden = cascade(
        features, state.hidden, extractor.condition, extractor.pooling_weights, extractor.neighbours
    )
    output, region_mask = extractor.expand_output(output)
    update = torch.complex(output[:, 0], output[:, 1] * extractor.imaginary_sign) * (phase * extractor.error_scale)
    limit = CONSTANTS.max_log_weight
    log_weights = limit * torch.tanh(output[:, 2:].movedim(1, 0) / limit)
    weights = log_weights.exp() * (0.5 * region_mask / extractor.error_scale)
    update, weights = update.reshape(shape), weights.reshape(2, *shape)

    # The product of this prior and a zero-mean prior in the background.
    background_weight = scan.background_weight + CONSTANTS.excluded_weight * (1 - region_mask)
    update = update - (state.image + update) * (background_weight / (background_weight + weights.mean(0)))
    weights = weights + background_weight
    residual = state.residual - _SelfAdjoint.apply(update, scan.encoding.normal)
    return state.image + update, hidden, _DataConsistency(scan, phase.reshape(shape), weights.unbind(), residual)


class _DataConsistency:
    """The real normal equations for the change of the image that lowers the data `residual`.

    The two `weights` (slice, channel, z, y, x) penalise the change's real and imaginary part, with `phase` removed.
    Each contrast of each slice is an independent system, with its own CG step sizes.
    """

    def __init__(self, scan: NetworkInput, phase: Tensor, weights: Sequence[Tensor], residual: Tensor) -> None:
        self._encoding, self._phase, self._conjugate = scan.encoding, phase, phase.conj().resolve_conj()
        # `torch.complex` interleaves two arrays several times faster than `torch.stack`.
        self._weight = self._to_systems(torch.complex(*weights))
        inverses = (1 / (scan.encoding.normal_diagonal + weight) for weight in weights)
        self._preconditioner = self._to_systems(torch.complex(*inverses))
        self._rhs = self._to_systems(residual * self._conjugate)

    def get_cg_arguments(self, iteration_count: int) -> tuple[Callable[[Tensor], Tensor], Tensor, int, Tensor]:
        return self._apply_system, self._rhs, iteration_count, self._preconditioner

    def to_images(self, change: Tensor, cg_residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the complex change of the image, and the data residual that remains after it."""
        return self._to_image(change), self._to_image(torch.addcmul(cg_residual, self._weight, change))

    def _apply_system(self, systems: Tensor) -> Tensor:
        projected = _SelfAdjoint.apply(self._to_image(systems), self._encoding.normal) * self._conjugate
        return torch.addcmul(self._to_systems(projected), self._weight, systems)

    def _to_systems(self, image: Tensor) -> Tensor:
        shape = self._phase.shape
        system_count = shape[:2].numel() // self._encoding.maps.shape[1]
        return torch.view_as_real(image).expand(*shape, 2).reshape(system_count, -1)

    def _to_image(self, systems: Tensor) -> Tensor:
        return torch.view_as_complex(systems.view(*self._phase.shape, 2)) * self._phase


class _SelfAdjoint(torch.autograd.Function):
    """A self-adjoint operator is its own derivative, so autograd need not store the coil images."""

    @staticmethod
    def forward(context: Any, image: Tensor, operator: Callable[[Tensor], Tensor]) -> Tensor:
        context.operator = operator
        return operator(image)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.operator(gradient), None
