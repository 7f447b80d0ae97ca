"""The transform from ramp-sampled readouts to projections along x, and from those to Cartesian lines."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gadget.mrd.epi import EPI_IDENTIFIER, EpiTiming
from gadget.mrd.header import EncodingSpace
from zsdugp.errors import InputError

_GYROMAGNETIC_RATIO_HZ_PER_T = 42.577e6
# Whole-body gradients reach 200 T/m/s on each axis.
_MAX_SLEW_RATE_T_PER_M_S = 250
# Converters round the times to whole microseconds, and sequences to a raster of 10.
_TIMING_TOLERANCE_US = 10
# In cycles per FOV. Above 1, the edges of the FOV alias along x.
_MAX_SAMPLE_SPACING = 1.05
_TIMING_REMEDY = (
    f"give the header a {EPI_IDENTIFIER} trajectoryDescription with the rampUpTime, flatTopTime and rampDownTime of "
    "a trapezoid (siemens_to_ismrmrd: -x IsmrmrdParameterMap_Siemens_EPI.xsl), or regrid the readouts beforehand"
)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The samples of a forward readout, in cycles per FOV. A reversed one has the negative, in time order."""

    positions: np.ndarray  # (sample,)
    flat_top_positions: np.ndarray  # (sample,): the extension of the flat top's straight line
    spacings: np.ndarray  # (sample,): the distance that is covered during each dwell
    times: np.ndarray  # (sample,): from the middle of the ADC window, in echo spacings
    column_count: int
    dwell_us: float

    @property
    def effective_dwell_us(self) -> float:
        """The dwell time of a uniform readout that has the mean noise variance of the regridded one."""
        return self.dwell_us * self.column_count / float(np.square(self.spacings).sum())


@lru_cache(maxsize=8)
def compute_trajectory(space: EncodingSpace, sample_count: int, dwell_us: float, echo_spacing_us: float) -> Trajectory:
    """Return the trajectory of raw readouts in the EPI `space`. Its ADC window spans the encoded matrix.

    Args:
        sample_count: of a readout, without discarded samples.
        dwell_us: of a readout. The header's value has precedence.
        echo_spacing_us: 0 if it is unknown.

    Raises:
        InputError: the header does not determine the positions of the samples.
    """
    timing, column_count = space.epi or EpiTiming(), space.encoded.matrix[2]
    dwell_us = timing.dwell_us or dwell_us
    window_us = sample_count * dwell_us
    if not timing.duration_us:
        _check_flat_top_sampling(space, window_us, echo_spacing_us)
        timing = EpiTiming(flat_top_us=window_us)
    if not 0 < window_us < timing.duration_us - timing.delay_us + _TIMING_TOLERANCE_US:
        raise InputError(
            f"the ramp shape of this EPI scan is unknown: {sample_count} samples of {dwell_us:g} us after a delay of "
            f"{timing.delay_us:g} us do not fit in its gradient lobe of {timing.duration_us:g} us; {_TIMING_REMEDY}"
        )
    # The stated delay is rounded or absent, so it counts only if the window is clearly asymmetric.
    start_us = (timing.duration_us - window_us) / 2
    if timing.delay_us and abs(timing.delay_us - start_us) > max(dwell_us, 1):
        start_us = timing.delay_us
    times_us = start_us + dwell_us * np.arange(2 * sample_count + 1) / 2  # the edges and middles of the dwells
    areas, flat_top_areas = _integrate_gradient(timing, times_us)
    scale = column_count / (areas[-1] - areas[0])
    spacings = scale * np.diff(areas[::2])
    if spacings.max() > _MAX_SAMPLE_SPACING:
        raise InputError(
            f"the {sample_count} samples of an EPI readout are too few for an encoded matrix of {column_count}; "
            "readout-segmented EPI is not supported, so give a scan with whole readouts, or correct encodedSpace"
        )
    times = (times_us[1::2] - times_us.mean()) / max(echo_spacing_us, timing.duration_us)
    return Trajectory(scale * areas[1::2], scale * flat_top_areas[1::2], spacings, times, column_count, dwell_us)


def _integrate_gradient(timing: EpiTiming, times_us: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the area of a unit trapezoid from its centre of area to `times_us`, and that of its extended flat top."""
    up, flat_top, down = timing.ramp_up_us, timing.flat_top_us, timing.ramp_down_us
    flat_top_areas = times_us - up / 2 - (flat_top + (up + down) / 2) / 2
    areas = flat_top_areas.copy()
    if up:
        areas += np.maximum(up - times_us, 0) ** 2 / (2 * up)
    if down:
        areas -= np.maximum(times_us - up - flat_top, 0) ** 2 / (2 * down)
    return areas, flat_top_areas


def _check_flat_top_sampling(space: EncodingSpace, window_us: float, echo_spacing_us: float) -> None:
    """Times of 0 mean either no ramp sampling or sinusoidal ramps. Require a gap in which the gradient can reverse."""
    pixel_m = 1e-3 * space.encoded.fov_mm[2] / space.encoded.matrix[2]
    if not (echo_spacing_us and pixel_m and window_us > 0):
        raise InputError(f"the ramp shape of this EPI scan is unknown: the header has no ramp times; {_TIMING_REMEDY}")
    gradient_t_per_m = 1 / (_GYROMAGNETIC_RATIO_HZ_PER_T * pixel_m * window_us * 1e-6)
    if (echo_spacing_us - window_us) * 1e-6 * _MAX_SLEW_RATE_T_PER_M_S < 2 * gradient_t_per_m:
        raise InputError(
            f"the ramp shape of this EPI scan is unknown: the header has no ramp times, but the ADC window takes "
            f"{window_us:g} us of an echo spacing of {echo_spacing_us:g} us, as with sinusoidal ramps; {_TIMING_REMEDY}"
        )


def project_readouts(
    samples: np.ndarray, polarities: np.ndarray, trajectory: Trajectory, offset_fov: float
) -> np.ndarray:
    """Return the density-weighted inverse DFT (echo, coil, x) of readouts on `trajectory`, with x = 0 at n // 2.

    Args:
        samples: (echo, coil, sample), in time order.
        polarities: (echo,), 1 for forward readouts and -1 for reversed ones.
        offset_fov: of the FOV centre from the isocentre along x, in FOVs. The receiver has removed it with a constant
            frequency, which leaves a phase error on the ramps.
    """
    projections = np.empty((*samples.shape[:2], trajectory.column_count), np.complex64)
    for polarity in (1, -1):
        rows = samples[polarities == polarity].reshape(-1, samples.shape[2])
        projected = rows @ _make_projection_matrix(trajectory, polarity, offset_fov)
        projections[polarities == polarity] = projected.reshape(-1, *projections.shape[1:])
    return projections


@lru_cache(maxsize=16)
def _make_projection_matrix(trajectory: Trajectory, polarity: int, offset_fov: float) -> np.ndarray:
    size = trajectory.column_count
    cycles = np.outer(trajectory.positions, (np.arange(size) - size // 2) / size)
    cycles -= offset_fov * (trajectory.flat_top_positions - trajectory.positions)[:, None]
    return (trajectory.spacings[:, None] * np.exp(2j * np.pi * polarity * cycles) / size**0.5).astype(np.complex64)


def to_projections(lines: np.ndarray) -> np.ndarray:
    """Return the centred orthonormal inverse FFT of `lines` (..., kx)."""
    return np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(lines, -1), norm="ortho"), -1)


def to_lines(projections: np.ndarray) -> np.ndarray:
    """Return the centred orthonormal FFT of `projections` (..., x)."""
    return np.fft.fftshift(np.fft.fft(np.fft.ifftshift(projections, -1), norm="ortho"), -1)
