"""The summary of a scan that `inspect` and `recon` print. It imports no torch, so that `inspect` starts quickly."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gadget.assembly.frames import Frame
from gadget.assembly.placement import SamplingMask, compute_sampling_mask
from gadget.assembly.validation import check_lines
from gadget.config import BYTES_PER_DENSE_SAMPLE, ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import compute_energy, count_central_lines
from gadget.preprocessing.acquisitions import get_cancellation
from zsdugp.config.limits import MAX_FITTED_VOXELS, MIN_ACS_LINE_COUNT
from zsdugp.operators.extent import Extent

# The memory of Python with torch, and of the network fit.
_BASE_BYTES, _FIT_BYTES_PER_VOXEL = 0.35e9, 1500


def summarise_scan(header: Header, frames: Sequence[Frame], settings: ScanSettings) -> dict[str, Any]:
    """Return the JSON object of `inspect` for the `frames` of a scan with `header`, as `settings` would solve it."""
    repairs = [*header.repairs, *(text for frame in frames for text in check_lines(frame))]
    readout_bytes = sum(line.data.nbytes for frame in frames for lines in frame.contrasts for line in lines)
    image_bytes = sum(8 * frame.image_count * math.prod(frame.grid.image_shape) for frame in frames)
    solver_bytes = max(_estimate_solver_bytes(frame, settings) for frame in frames)
    summary = {
        "series": describe_series(header, frames, settings),
        "repairs": list(dict.fromkeys(repairs)),
        "memory_gb": round((_BASE_BYTES + readout_bytes + 3 * image_bytes + solver_bytes) / 1e9, 1),
    }
    for frame in frames:
        settings.check_contrasts(len(frame.contrasts))
    return summary | ({"qalas": vars(protocol)} if (protocol := settings.qalas_protocol) else {})


def describe_series(header: Header, frames: Sequence[Frame], settings: ScanSettings) -> list[dict[str, Any]]:
    """Return one JSON object for each encoding space of `frames`, with the sampling of its first nonzero frame."""
    spaces = sorted({frame.key.space for frame in frames})
    groups = ([frame for frame in frames if frame.key.space == space] for space in spaces)
    return [_describe_space(header, group, settings) for group in groups]


def _describe_space(header: Header, frames: Sequence[Frame], settings: ScanSettings) -> dict[str, Any]:
    frame = next((frame for frame in frames if any(map(compute_energy, frame.contrasts[0]))), frames[0])
    grid, masks = frame.grid, [compute_sampling_mask(frame, readouts, settings) for readouts in frame.contrasts]
    sampling = [_describe_sampling(mask) for mask in masks]
    names, keys = ("slice", "repetition", "phase", "set"), [key for each in frames for key in each.slice_keys]
    noise = "estimated from the image data" + "; its noise scan is another measurement" * header.depends_on_noise_scan
    return {
        "encoded_matrix": list(grid.encoded_shape[::-1]),
        "image_matrix": settings.get_image_shape(grid.image_shape)[::-1],
        "fov_mm": [round(length, 3) for length in grid.fov_mm[::-1]],
        "n_coils": frame.coil_count,
        "n_contrasts": len(frame.contrasts),
        "n_averages": len({line.idx.average for line in frame.contrasts[0]}),
        **{f"n_{name}s": len({getattr(key, name) for key in keys}) for name in names},
        "sampling": sampling,
        "calibration": _describe_calibration(frame, masks[0].lines, sampling[0]["acceleration"] > 1),
        "noise": "a noise scan" if frame.noise else "the repeats" if frame.averages else noise,
        **_describe_channels(frame),
    }


def _describe_channels(frame: Frame) -> dict[str, Any]:
    cancellation = get_cancellation(frame.contrasts[0][0])
    sense_channels = cancellation.sense_channels if cancellation else ()
    channels = range(frame.coil_count + len(sense_channels))
    roles = {"channel_roles": ["emi" if channel in sense_channels else "imaging" for channel in channels]}
    return roles | ({"emi_reduction_db": round(cancellation.reduction_db, 1)} if cancellation else {})


def _describe_sampling(mask: SamplingMask) -> dict[str, Any]:
    lines, columns, is_scattered = mask
    axes: dict[str, Any] = {"x": columns, "y": lines.any(0)} | ({"z": lines.any(1)} if len(lines) > 1 else {})
    description: dict[str, Any] = {}
    for name, is_acquired in axes.items():
        extent = Extent.from_mask(is_acquired if is_acquired.any() else ~is_acquired)
        resolution = round(extent.band / extent.size, 3)
        description[name] = {"skipped": extent.skipped, "fraction": round(extent.fraction, 3), "resolution": resolution}
    description["acceleration"] = _estimate_step(lines) * _estimate_step(lines.any(1)[None])
    return description | ({"is_scattered": True} if is_scattered else {})


def _estimate_step(mask: np.ndarray) -> int:
    """Return the nominal spacing within the rows of a 2D `mask`. The quantile excludes the ACS lines."""
    steps = np.concatenate([np.diff(np.flatnonzero(row)) for row in mask])
    return int(np.quantile(steps, 0.8, method="higher")) if steps.size else 1


def _describe_calibration(frame: Frame, line_mask: np.ndarray, is_accelerated: bool) -> str:
    if frame.coil_count == 1 and not is_accelerated:
        return "none needed"
    if frame.bands:
        shifts = ", ".join(f"{band.caipi_shift % 1:.3g}" for band in frame.bands)
        return f"single-band reference; multiband {len(frame.bands)}, with CAIPI shifts of {shifts} FOV"
    if frame.is_time_averaged:
        return "averaged over time"
    if frame.reference:
        return f"separate, {len(frame.reference)} lines"
    lines = {(z, y) for z, y in np.argwhere(line_mask).tolist()}
    acs_count = count_central_lines(lines, (len(line_mask) // 2, line_mask.shape[1] // 2)) if lines else 0
    return f"embedded, {acs_count} lines" if acs_count >= MIN_ACS_LINE_COUNT else "none; give --reference or --maps"


def _estimate_solver_bytes(frame: Frame, settings: ScanSettings) -> float:
    contrast_count, voxel_count = frame.image_count, math.prod(frame.grid.solved_shape)
    dense_sample_count = contrast_count * frame.coil_count * voxel_count
    line_bytes = 8 * frame.coil_count * frame.grid.column_count * sum(map(len, frame.contrasts))
    fit_bytes = _FIT_BYTES_PER_VOXEL * contrast_count * min(voxel_count, MAX_FITTED_VOXELS)
    if frame.is_volume and frame.coil_count > 1:  # the planes are solved before any fit of their image
        dense_sample_count = min(dense_sample_count, settings.max_dense_sample_count)
        return line_bytes + max(BYTES_PER_DENSE_SAMPLE * dense_sample_count, fit_bytes)
    return line_bytes + BYTES_PER_DENSE_SAMPLE * dense_sample_count + fit_bytes
