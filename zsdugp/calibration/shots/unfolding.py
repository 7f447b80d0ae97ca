"""SENSE for the undersampled shots of a slice, each with its own phase (Chen et al., NeuroImage 2013; 72:41).

All arrays are transformed along the readout, so each position along x is a small independent system.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from zsdugp.calibration.shots.phase_maps import ShotModel
from zsdugp.operators.coils import normalise_maps
from zsdugp.operators.filters import compute_power
from zsdugp.operators.fourier import compute_outer_product, crop_or_pad, get_offsets, to_image, to_kspace
from zsdugp.operators.solver import solve_cg, to_complex, to_real_imag

_Y_AXIS = (-2,)


@dataclass(frozen=True)
class UnfoldingConstants:
    """Empirical."""

    max_calibration_size: int = 32  # k-space samples along each axis
    # Tikhonov weights, relative to the mean eigenvalue: of the common image, and of each shot's deviation from it.
    joint_regularisation: float = 1e-3
    shot_regularisation: float = 1e-2
    cg_iteration_count: int = 12


CONSTANTS = UnfoldingConstants()


def compute_coil_maps(calibration: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return maps (coil, 1, y, x) of `shape` from fully sampled, centred `calibration` (coil, 1, y, x)."""
    window_shape = [min(size, CONSTANTS.max_calibration_size) for size in calibration.shape[-3:]]
    windows = [torch.cos(torch.pi * get_offsets(size) / (size + 1)) ** 2 for size in window_shape]
    apodised = crop_or_pad(calibration, window_shape) * compute_outer_product(windows)
    return normalise_maps(to_image(crop_or_pad(apodised, shape)))


def make_sense_model(hybrid: Tensor, masks: Tensor, maps: Tensor) -> ShotModel:
    """Return the model of undersampled shots. It holds dense matrices, so it is for a low resolution.

    Args:
        hybrid: (shot, coil, 1, ky, x), transformed along the readout.
        masks: boolean (shot, ky).
        maps: coil sensitivities (coil, 1, y, x).
    """
    size = masks.shape[1]
    identity = torch.eye(size, dtype=torch.complex64)
    point_spreads = to_image(masks[:, :, None] * to_kspace(identity, _Y_AXIS), _Y_AXIS)
    columns = maps[:, 0].permute(2, 0, 1)  # (x, coil, y)
    normals = point_spreads[:, None] * (columns.mH @ columns)  # (shot, x, y, y)
    adjoints = (maps.conj() * to_image(hybrid, _Y_AXIS)).sum(1)[:, 0].mT[..., None]  # (shot, x, y, 1)
    densities = masks.float().mean(1)
    inverses = torch.linalg.inv(normals + CONSTANTS.shot_regularisation * densities[:, None, None, None] * identity)
    energy = compute_power(hybrid).double().sum()

    def evaluate_model(phases: Tensor) -> tuple[Tensor, float]:
        factors = phases[:, 0, 0].mT[..., None]
        normal, rhs = (factors.conj() * normals * factors.mT).sum(0), (factors.conj() * adjoints).sum(0)
        loading = CONSTANTS.joint_regularisation * densities.sum()
        image = torch.cholesky_solve(rhs, torch.linalg.cholesky(normal + loading * identity))
        deviations = factors.conj() * (inverses @ (adjoints - normals @ (factors * image)))
        explained = (rhs.conj() * image).real.double().sum() + loading * compute_power(image).double().sum()
        return (image + deviations)[..., 0].mT[:, None, None], float(energy - explained)

    return evaluate_model


def solve_common_image(hybrid: Tensor, masks: Tensor, maps: Tensor, phases: Tensor) -> Tensor:
    """Return the image (1, 1, y, x) that all shots have in common, given their `phases` (shot, 1, 1, y, x).

    `hybrid`, `masks` and `maps` are as in `make_sense_model`.
    """
    loading = CONSTANTS.joint_regularisation * masks.float().mean(1).sum()

    def apply_adjoint(lines: Tensor, phase: Tensor) -> Tensor:
        return phase.conj() * (maps.conj() * to_image(lines, _Y_AXIS)).sum(-4, keepdim=True)

    def apply_normal(real_imag: Tensor) -> Tensor:
        image = to_complex(real_imag)
        total = loading * image
        for mask, phase in zip(masks, phases, strict=True):
            total += apply_adjoint(mask[:, None] * to_kspace(maps * (phase * image), _Y_AXIS), phase)
        return to_real_imag(total)

    rhs = torch.stack(list(map(apply_adjoint, hybrid, phases))).sum(0, keepdim=True)
    return to_complex(solve_cg(apply_normal, to_real_imag(rhs), CONSTANTS.cg_iteration_count))[0]
