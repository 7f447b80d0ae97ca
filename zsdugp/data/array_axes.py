"""Heuristics for the leading axis of k-space (n, y, x), which can index coils, slices or partitions."""

import logging

import numpy as np

logger = logging.getLogger(__name__)

# The heuristics use the k-space samples within this radius of the centre.
_CENTRAL_RADIUS = 6
# Low-resolution images of three or more real coils had up to 0.88 of their energy in common, and slices 0.93 or more.
_MAX_SHARED_ENERGY = 0.92
# Energy of the strongest plane over that of every plane not adjacent to it. Along kz, measured volumes have 5 or
# more. Coil arrays have 1 to 2, or up to 4 with one dominant element. Short axes reach a ratio by chance
# more often.
_MIN_VOLUME_RATIO, _MIN_SHORT_AXIS_VOLUME_RATIO, _MIN_LONG_AXIS_SIZE = 4, 7, 8
_MIN_AMBIGUOUS_RATIO = 2.5


def detect_partition_axis(kspace: np.ndarray) -> bool:
    """Return whether axis -3 of `kspace` ([n,] plane, y, x) is kz. Warn if it is, or if it may be."""
    plane_count = kspace.shape[-3]
    energies = np.square(abs(_crop_centre(kspace))).sum((-2, -1)).reshape(-1, plane_count).sum(0)
    peak_index = int(energies.argmax())
    distant_energies = energies[abs(np.arange(plane_count) - peak_index) > 1]
    if plane_count < 4 or not np.isfinite(energies).all() or not distant_energies.any():
        return False
    ratio = energies[peak_index] / distant_energies.max()
    is_long_axis = plane_count >= _MIN_LONG_AXIS_SIZE
    is_central = abs(peak_index - plane_count // 2) <= (1 if is_long_axis else 0)
    volume_index, coil_index = ("None, None", "None, :, None") if kspace.ndim == 3 else ("None", ":, :, None")
    if is_central and ratio >= (_MIN_VOLUME_RATIO if is_long_axis else _MIN_SHORT_AXIS_VOLUME_RATIO):
        logger.warning(
            "the axis of length %d is read as the partitions of a volume, since its energy peaks at the centre; "
            "save kspace[%s] to confirm that, or kspace[%s] if it holds coils",
            *(plane_count, volume_index, coil_index),
        )
        return True
    # A partial Fourier volume that is saved without its skipped partitions has its peak off the centre.
    has_interior_peak = 0 < peak_index < plane_count - 1 and ratio >= 2 * _MIN_VOLUME_RATIO
    if has_interior_peak or (is_central and ratio >= _MIN_AMBIGUOUS_RATIO):
        logger.warning(
            "the axis of length %d is read as coils, but may hold the partitions of a volume; "
            "save centred kspace[%s] for a volume, or kspace[%s] for coils",
            *(plane_count, volume_index, coil_index),
        )
    return False


def warn_unless_coils(kspace: np.ndarray) -> None:
    """Warn if the planes of `kspace` (coil, y, x) have the same shading, as slices or echoes do and coils do not."""
    images = abs(np.fft.ifft2(_crop_centre(kspace))).reshape(len(kspace), -1)
    norms = np.linalg.norm(images, axis=1, keepdims=True)
    is_normalisable = np.isfinite(norms).all() and norms.all()
    if is_normalisable and np.linalg.norm(images / norms, 2) ** 2 > _MAX_SHARED_ENERGY * len(norms):
        logger.warning(
            "the first axis is read as coils and merged, but its %d images have the same shading; "
            "save slices as kspace[:, None, None, None], and contrasts as kspace[:, None]",
            len(kspace),
        )


def _crop_centre(kspace: np.ndarray) -> np.ndarray:
    y, x = (slice(max(size // 2 - _CENTRAL_RADIUS, 0), size // 2 + _CENTRAL_RADIUS) for size in kspace.shape[-2:])
    return kspace[..., y, x].astype(complex)
