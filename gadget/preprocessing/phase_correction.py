"""Phase correction of turbo spin echo scans, from echo trains without phase encoding.

Eddy currents give each echo of a train its own phase and delay, which cause ghosts. The readouts flagged
ACQ_IS_PHASECORR_DATA measure them, and `idx.segment` assigns each to its image readouts
(https://github.com/ismrmrd/siemens_to_ismrmrd/issues/32).
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.readouts import is_calibration_only, trim_readout
from gadget.preprocessing.acquisitions import (
    AUXILIARY,
    PHASE_CORRECTION,
    REVERSE,
    copy_readout,
    has_samples,
    is_encoded,
    project_readout,
)

# Two echoes whose normalised correlation is lower after the fit are noise, or are phase-encoded.
_MIN_COHERENCE = 0.5
# The fit must lower the squared residual by this many noise variances. Noise gives 1 on average.
_MIN_SIGNIFICANCE = 6
_DELAY_SEARCH_OVERSAMPLING = 8
_NEWTON_STEP_COUNT = 2


class EchoError(NamedTuple):
    """The phase and delay of an echo, relative to the reference echo."""

    phase_rad: float
    delay_samples: float
    dwell_us: float  # of those samples


@dataclass
class _EchoTrain:
    reference: Acquisition  # its first phase correction readout
    errors: dict[tuple[int, int], EchoError | None] = field(default_factory=dict)  # by (segment, average)
    latest_errors: dict[int, EchoError | None] = field(default_factory=dict)  # by segment


def correct_echo_phase(
    header: Header, acquisitions: Iterator[Acquisition], settings: ScanSettings
) -> Iterator[Acquisition]:
    """Remove from each readout the phase and delay that the latest phase correction readout of its segment shows."""
    trains: dict[tuple[int, ...], _EchoTrain] = {}
    has_separate_reference = any(space.calibration_mode == "separate" for space in header.spaces)

    def make_train_key(readout: Acquisition) -> tuple[int, ...]:
        counters, is_separate = readout.idx, has_separate_reference and is_calibration_only(readout)
        polarity = readout.flags & REVERSE
        return readout.encoding_space_ref, counters.slice, counters.contrast, counters.set, polarity, is_separate

    for readout in acquisitions:
        if readout.flags & AUXILIARY == PHASE_CORRECTION and has_samples(readout):
            counters, train = readout.idx, trains.get(key := make_train_key(readout))
            # A new reference in each repetition preserves phase changes over time.
            if train is None or train.reference.idx.repetition != counters.repetition:
                train = trains[key] = _EchoTrain(readout)
            error = estimate_echo_error(readout, train.reference)
            train.errors[counters.segment, counters.average] = train.latest_errors[counters.segment] = error
        elif trains and is_encoded(readout) and (train := trains.get(make_train_key(readout))):
            segment = readout.idx.segment
            if error := train.errors.get((segment, readout.idx.average), train.latest_errors.get(segment)):
                readout = _remove_error(readout, error)
        yield readout


def estimate_echo_error(echo: Acquisition, reference: Acquisition) -> EchoError | None:
    """Fit a constant and a linear phase along x to `echo` relative to `reference`. Return None if not significant."""
    (samples, centre), (reference_samples, reference_centre) = trim_readout(echo), trim_readout(reference)
    if echo is reference or (samples.shape, centre) != (reference_samples.shape, reference_centre):
        return None
    projection, reference_projection = project_readout(samples), project_readout(reference_samples)
    product = (projection * reference_projection.conj()).sum(0)
    if not product.any():
        return None
    product /= np.linalg.norm(projection) * np.linalg.norm(reference_projection)
    sample_count = len(product)
    radians_per_sample = 2 * np.pi * np.fft.fftfreq(sample_count)  # (x,)

    # The delay maximises the cross-correlation: a search on a fine grid, then Newton steps.
    search_size = _DELAY_SEARCH_OVERSAMPLING * sample_count
    correlation = np.fft.fft(np.fft.fftshift(product), search_size)
    delay = float(np.fft.fftfreq(search_size, 1 / sample_count)[abs(correlation).argmax()])
    for _ in range(_NEWTON_STEP_COUNT):
        residual = product * np.exp(-1j * delay * radians_per_sample)
        residual *= np.exp(-1j * np.angle(residual.sum()))
        offsets = radians_per_sample - np.average(radians_per_sample, weights=abs(residual))
        if (curvature := residual.real @ offsets**2) > 0:
            delay += residual.imag @ offsets / curvature
    fitted = (product * np.exp(-1j * delay * radians_per_sample)).sum()

    coherence = abs(fitted)
    is_significant = (coherence - product.sum().real) * samples.size > _MIN_SIGNIFICANCE * max(1 - coherence, 1e-9)
    if coherence < _MIN_COHERENCE or not is_significant:
        return None
    return EchoError(float(np.angle(fitted)), delay, echo.sample_time_us)


def _remove_error(readout: Acquisition, error: EchoError) -> Acquisition:
    samples, _ = trim_readout(readout)
    if not np.isfinite(samples).all():
        return readout
    has_dwell_times = 0 < error.dwell_us < np.inf and 0 < readout.sample_time_us < np.inf
    delay = error.delay_samples * (error.dwell_us / readout.sample_time_us if has_dwell_times else 1)
    # Zero padding keeps one end of an asymmetric echo from wrapping to the other.
    sample_count = samples.shape[1]
    ramp = np.exp(-1j * (error.phase_rad + 2 * np.pi * delay * np.fft.fftfreq(2 * sample_count)))
    shifted = np.fft.fft(np.fft.ifft(samples, 2 * sample_count) * ramp)[:, :sample_count]
    corrected = readout.data.copy()
    corrected[:, readout.discard_pre : readout.discard_pre + sample_count] = shifted * samples.any(0)  # zeros are gaps
    return copy_readout(readout, corrected)
