"""QALAS maps from reconstructed images: input checks, the tissue mask, the fit and a check of its residual."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from zsdugp.backend.cuda import is_out_of_memory, use_device
from zsdugp.backend.device import get_batch_size, select_device
from zsdugp.config.qalas_protocol import POSITIVE_TRAINS, TRAIN_COUNT, QalasProtocol
from zsdugp.config.settings import Settings
from zsdugp.data.tensors import Array, ArrayT, broadcast_argument, to_tensor
from zsdugp.errors import InputError, SettingsError
from zsdugp.operators.filters import compute_peak_component, compute_power
from zsdugp.qalas.dictionary import QalasDictionary
from zsdugp.qalas.signal import compute_qalas_signals


@dataclass(frozen=True)
class MatchingConstants:
    """Empirical."""

    # A voxel is background if the norm of its five signals is below either of these.
    background_to_noise: float = 3  # noise standard deviations
    background_to_tissue: float = 0.02  # of the 99th percentile of that norm
    # The model is checked in voxels above this multiple of the background threshold, if there are enough of them.
    min_checked_level: float = 4
    min_checked_count: int = 100
    max_residual: float = 0.08  # median, relative to the signal norm; noise alone gives a few percent
    # Relative to the nominal flip angle: values are clamped to the first range, and their median must be in the second.
    b1_range: tuple[float, float] = (0.2, 2.0)
    median_b1_range: tuple[float, float] = (0.5, 1.5)


CONSTANTS = MatchingConstants()


@dataclass(frozen=True)
class QalasMaps(Generic[ArrayT]):
    """Quantitative maps, each float32 (..., z, y, x) and 0 in the background."""

    t1_ms: ArrayT
    t2_ms: ArrayT
    proton_density: ArrayT  # in the images' units, and with their receive bias field
    inversion_efficiency: ArrayT  # from 0.5 to 1


def match_qalas(
    image: ArrayT, settings: Settings, b1: Array | None = None, noise_std: Array | float = 0.0
) -> QalasMaps[ArrayT]:
    """Return T1, T2, proton density and inversion efficiency maps from the five contrasts of a QALAS scan.

    Args:
        image: complex (..., contrast, z, y, x), as `reconstruct` returns it. Magnitudes lack the signal's sign.
        settings: give the sequence timing and the device.
        b1: the flip angle relative to the nominal one, which broadcasts to (..., z, y, x). 0 stands for unknown.
        noise_std: as in `Result`. Voxels at the noise level are set to 0.
    """
    return match_with_checked_b1(image, settings, check_b1(to_tensor("b1", 1.0 if b1 is None else b1)), noise_std)


@torch.no_grad()
def match_with_checked_b1(image: ArrayT, settings: Settings, b1: Tensor, noise_std: Array | float) -> QalasMaps[ArrayT]:
    """Run `match_qalas` with a `b1` from `check_b1`, or with a slice of one, whose median may be far from 1."""
    if (protocol := settings.qalas_protocol) is None:
        raise SettingsError("QALAS maps need the timing; give the qalas_ settings, or set qalas to published")
    signals = to_tensor("image", image)
    if signals.ndim < 4 or signals.shape[-4] != TRAIN_COUNT or not signals.is_complex() or not signals.isfinite().all():
        raise InputError(f"image is {signals.dtype} {tuple(signals.shape)}, but needs finite complex (..., 5, z, y, x)")
    has_signal = signals.flatten(-3).any(-1)
    if (is_empty := ~has_signal & has_signal.any(-1, keepdim=True)).any():
        contrast = int(is_empty.nonzero()[0, -1])
        raise InputError(f"QALAS contrast {contrast} is empty, and maps need all five; set qalas to off")
    noise = broadcast_argument("noise_std", to_tensor("noise_std", noise_std), signals.shape[:-4], "...")
    peak = compute_peak_component(signals)
    signals = (signals / peak).to(torch.complex64).movedim(-4, 0)
    level = compute_power(signals).sum(0).sqrt()
    voxel_levels = level.flatten(-3)
    tissue_level = voxel_levels.kthvalue(math.ceil(0.99 * voxel_levels.shape[-1])).values
    noise_threshold = CONSTANTS.background_to_noise * noise / peak
    threshold = torch.maximum(CONSTANTS.background_to_tissue * tissue_level, noise_threshold)[..., None, None, None]
    is_tissue = level > threshold
    signals, b1 = signals[:, is_tissue], broadcast_argument("b1", b1, level.shape, "..., z, y, x")[is_tissue]

    try:
        values = _fit_maps(protocol, signals, b1, select_device(settings.device))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        values = _fit_maps(protocol, signals, b1, torch.device("cpu"))
    is_checked = (level > CONSTANTS.min_checked_level * threshold)[is_tissue]
    _check_residual(protocol, values[:, is_checked], signals[:, is_checked], b1[is_checked])
    maps = torch.zeros(4, *level.shape)
    maps[:, is_tissue] = values
    maps[2] *= peak
    return QalasMaps(*(maps.to(image.device) if isinstance(image, Tensor) else maps.numpy()))


def _check_residual(protocol: QalasProtocol, maps: Tensor, signals: Tensor, b1: Tensor) -> None:
    """Raise `InputError` unless `maps` (4, voxel) explain the complex `signals` (train, voxel).

    Contrasts in the wrong order would still get values, and some would look plausible.
    """
    if len(b1) < CONSTANTS.min_checked_count:
        return
    t1_ms, t2_ms, density, efficiency = maps
    model = density * compute_qalas_signals(protocol, t1_ms, t2_ms, efficiency, b1)
    residual = ((model - _to_signed_real(signals)).square().sum(0) / compute_power(signals).sum(0)).sqrt().median()
    if residual > CONSTANTS.max_residual:
        raise InputError(
            f"median relative residual of the QALAS fit is {residual:.3f}, above the limit of "
            f"{CONSTANTS.max_residual}; check the timing, and that contrast 0 is the train after the T2 preparation, "
            "with the others in acquisition order; or set qalas to off"
        )


def check_b1(b1: Tensor) -> Tensor:
    """Validate the relative flip angles `b1`, of any shape. Return them clamped, with 1 where they are unknown."""
    if b1.is_complex():
        raise InputError(f"the B1 map is complex ({b1.dtype}); give the flip angle relative to the nominal one")
    b1 = b1.float()
    is_known = b1.isfinite() & (b1 > 0)
    if not is_known.any():
        raise InputError("the B1 map has no positive value; give the flip angle relative to the nominal one")
    median, (min_median, max_median) = b1[is_known].median(), CONSTANTS.median_b1_range
    if not min_median <= median <= max_median:
        raise InputError(
            f"the B1 map's median is {float(median):.3g}, outside {min_median} to {max_median}; "
            "scale it so that 1 is the nominal flip angle"
        )
    return torch.where(is_known, b1, 1).clamp(*CONSTANTS.b1_range)


def _fit_maps(protocol: QalasProtocol, signals: Tensor, b1: Tensor, device: torch.device) -> Tensor:
    """Return maps (4, voxel) on the CPU, fitted on `device` to the complex `signals` (train, voxel)."""
    batch_size = 4 * get_batch_size(device, 32)
    with use_device(device):
        dictionary = QalasDictionary(protocol, device)
        maps = [
            dictionary.fit_voxels(_to_signed_real(batch_signals.to(device)), batch_b1.to(device)).cpu()
            for batch_signals, batch_b1 in zip(signals.split(batch_size, 1), b1.split(batch_size), strict=True)
        ]
    return torch.cat(maps, 1)


def _to_signed_real(signals: Tensor) -> Tensor:
    """Return `signals` (train, voxel) without their common phase. That of their squares is independent of sign."""
    real = (signals * torch.exp(-0.5j * signals.square().sum(0).angle())).real
    return real * real[list(POSITIVE_TRAINS)].sum(0).sign()
