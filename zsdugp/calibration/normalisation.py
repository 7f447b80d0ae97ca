"""Scaling of a batch to a peak of 1, since squares of raw scanner units can leave the range of float32."""

import torch
from torch import Tensor

from zsdugp.calibration.phase_reference import select_phase_coil
from zsdugp.data.kspace import KSpace
from zsdugp.operators.fourier import crop_or_pad


def normalise_kspace(kspace: KSpace) -> tuple[KSpace, Tensor]:
    """Return `kspace` masked and scaled, with a calibration mask and a phase coil, and the divisor (slice,)."""
    samples = kspace.samples * kspace.mask[:, :, None].to(kspace.samples.device)
    scale = torch.view_as_real(samples).flatten(1).abs().amax(1)
    scale = torch.where(scale > 1e-36, scale, 1)

    def divide_by_scale(array: Tensor) -> Tensor:
        return (array * (1 / scale).reshape(-1, *[1] * (array.ndim - 1))).contiguous()

    samples = phase_source = divide_by_scale(samples)
    calibration, calibration_mask = None, kspace.calibration_mask
    if kspace.calibration is not None:
        grid = [samples.shape[-3], *kspace.calibration.shape[-2:]]
        calibration = phase_source = crop_or_pad(divide_by_scale(kspace.calibration), grid)
        if calibration_mask is None:
            calibration_mask = calibration.any(2).any(-3, keepdim=True).expand_as(calibration[:, :, 0]).cpu()
    normalised = KSpace(
        samples=samples,
        mask=kspace.mask,
        calibration=calibration,
        calibration_mask=calibration_mask,
        maps=None if kspace.maps is None else kspace.maps.contiguous(),
        noise=None if kspace.noise is None else divide_by_scale(kspace.noise),
        noise_realisation=None if kspace.noise_realisation is None else divide_by_scale(kspace.noise_realisation),
        phase_coil=select_phase_coil(phase_source) if kspace.phase_coil is None else kspace.phase_coil,
        pooled=kspace.pooled,
        caipi_shifts=kspace.caipi_shifts,
    )
    return normalised, scale
