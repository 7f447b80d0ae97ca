"""The readouts of an EPI scan that are already Cartesian: a gradient-echo reference, and those corrected upstream."""

import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.header import Header
from gadget.mrd.readouts import trim_readout
from gadget.preprocessing.epi.regridding import to_lines, to_projections
from gadget.preprocessing.epi.trains import EchoTrain

# Noise gives about 1, and a head more than 10.
_MIN_CONCENTRATION_RATIO = 2
# Fewer lines may all lie at high ky, where the energy is spread along kx.
_MIN_LINE_COUNT = 8


def convert_reference(train: EchoTrain, header: Header, is_projection: bool) -> list[Acquisition]:
    """Return the forward reference `train` in the EPI space of `header`. With `is_projection`, it runs along x."""
    space, first = header.spaces[train.key.space], train.readouts[0]
    epi_index = train.key.space if space.epi else next(index for index, each in enumerate(header.spaces) if each.epi)
    epi_space, sample_count = header.spaces[epi_index], train.key.shape[1]
    if not np.isclose(space.encoded.fov_mm[1], epi_space.encoded.fov_mm[1], rtol=0.01):
        return train.readouts  # its line spacing differs, so the sorter does not use it
    size, width_mm = epi_space.encoded.matrix[2], epi_space.encoded.fov_mm[2]
    if not space.epi and sample_count == space.encoded.matrix[2] and width_mm:
        oversampling = max(1, round(space.encoded.fov_mm[2] / width_mm))
    else:  # no encoding space describes these readouts
        oversampling = 1 if sample_count in (size, epi_space.recon.matrix[2]) else 2
    samples = to_lines(train.stack_samples()) if is_projection else train.stack_samples()
    lines = resize_centred(samples, oversampling * size, trim_readout(first)[1])
    lines = to_lines(resize_centred(to_projections(lines), size)) / oversampling**0.5
    return train.make_readouts(lines, oversampling * first.sample_time_us, epi_index, segment=0)


def detect_projections(samples: np.ndarray) -> bool | None:
    """Return whether `samples` (echo, coil, sample) run along x, as behind Gadgetron's EPICorr. None if unclear."""
    if len(samples) < _MIN_LINE_COUNT or not (samples.any() and np.isfinite(samples).all()):
        return None

    def compute_concentration(values: np.ndarray) -> float:
        energy = np.square(abs(values), dtype=float).sum((0, 1))
        return float(np.square(energy / energy.sum()).sum())

    # The energy of an extended object is concentrated in a few samples along kx, but not along x.
    ratio = compute_concentration(to_lines(samples)) / compute_concentration(samples)
    return ratio > 1 if max(ratio, 1 / ratio) > _MIN_CONCENTRATION_RATIO else None


def resize_centred(array: np.ndarray, size: int, centre_index: int | None = None) -> np.ndarray:
    """Crop or zero-pad the last axis of `array` to `size`, with `centre_index` (default n // 2) at `size // 2`."""
    start = size // 2 - (array.shape[-1] // 2 if centre_index is None else centre_index)
    kept = array[..., max(-start, 0) : size - start]
    resized = np.zeros((*array.shape[:-1], size), np.complex64)
    resized[..., max(start, 0) : max(start, 0) + kept.shape[-1]] = kept
    return resized
