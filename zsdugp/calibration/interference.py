"""EMI cancellation of dense k-space, whose index order stands in for the order of acquisition."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.emi.detection import detect_echoes, find_sense_channels, is_centre_sampled, select_probe_lines
from zsdugp.emi.transfer import compute_reduction_db, subtract_interference


def cancel_emi(
    kspace: KSpace, repeats: Tensor | None, settings: Settings
) -> tuple[KSpace, Tensor | None, dict[str, Tensor]]:
    """Return `kspace` and its `repeats` (repeat, *kspace.shape) without sense channels, and the tuning values."""
    channels = settings.get_emi_channels(kspace.shape[2])
    if not (channels := _detect_channels(kspace) if channels is None else channels):
        return kspace, repeats, {}
    is_imaging = ~np.isin(np.arange(kspace.shape[2]), channels)

    def cancel_array(array: Tensor, channel_axis: int = -4) -> tuple[Tensor, float]:
        samples = array.movedim(channel_axis, 0).numpy()
        is_acquired = samples.any((0, -1))
        lines, cancelled = samples[:, is_acquired], samples[is_imaging]
        cancelled[:, is_acquired] = subtract_interference(lines[is_imaging], lines[~is_imaging])
        reduction_db = compute_reduction_db(lines[is_imaging], cancelled[:, is_acquired])
        return torch.from_numpy(cancelled).movedim(0, channel_axis).contiguous(), reduction_db

    samples, reduction_db = cancel_array((kspace.samples if repeats is None else repeats) * kspace.mask[:, :, None])
    cancelled = replace(
        kspace,
        samples=samples if repeats is None else samples.mean(0),
        calibration=None if kspace.calibration is None else cancel_array(kspace.calibration)[0],
        noise=None if kspace.noise is None else cancel_array(kspace.noise[:1], 1)[0].expand(kspace.shape[0], -1, -1),
        maps=None if kspace.maps is None else kspace.maps[:, is_imaging.tolist()],
        phase_coil=None if kspace.phase_coil is None else kspace.phase_coil[..., is_imaging.tolist()],
    )
    values = {"emi_channel_count": float(len(channels)), "emi_reduction_db": reduction_db}
    tuning = {name: torch.full(kspace.shape[:2], value) for name, value in values.items()}
    return cancelled, None if repeats is None else samples, tuning


def _detect_channels(kspace: KSpace) -> tuple[int, ...]:
    if kspace.shape[2] == 1 or kspace.maps is not None or kspace.lines is not None or kspace.caipi_shifts:
        return ()
    probes, centre = [], np.array(kspace.shape[3:5]) // 2
    for samples, mask in zip(kspace.samples.flatten(0, 1).numpy(), kspace.mask.flatten(0, 1).numpy(), strict=True):
        lines = np.argwhere(mask.any(-1))
        if not is_centre_sampled(distances := np.linalg.norm(lines - centre, axis=1)):
            continue
        z, y = lines[select_probe_lines(distances)].T
        probes.append(samples[:, z, y] * mask[z, y])
        if detect_echoes(probes[-1]).all():
            return ()
    return find_sense_channels(probes) if probes else ()
