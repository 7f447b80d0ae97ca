"""Cartesian k-space as a raw EPI scan: ramp sampling, alternating polarity, navigators and a Nyquist ghost."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import make_header, make_noise_readout, make_readout
from gadget.mrd.epi import EpiTiming, format_epi_description

_SLICE_THICKNESS_MM = 3.0
_NOISE_READOUT_COUNT = 16
_NAVIGATOR_POLARITIES = (-1, 1, -1)
_STEPS_PER_DWELL = 16  # of the numerical integration of the gradient


@dataclass(frozen=True)
class EpiProtocol:
    """The sequence and the scanner's imperfections. The readout has twofold oversampling and 2 mm pixels by default."""

    acceleration: int = 1
    acquired_fraction: float = 0.75  # of ky; the first lines are omitted
    shot_count: int = 1  # interleaved shots of each image
    reference: Literal["epi", "segmented", "gre"] = "epi"  # acquired once for each slice if `acceleration` > 1
    reference_line_count: int = 24
    pixel_mm: float = 2.0
    ramp_us: int = 140
    flat_top_us: int = 360
    delay_us: int = 32  # from the start of the ramp to the ADC window, which is symmetric
    noise_std: float = 0.0  # of a complex sample of a fully sampled Cartesian scan with the same ADC duration
    # The phase of forward minus reversed echoes in rad, as coefficients of 1, x, x**2, ... with x in FOVs.
    odd_even_phase: tuple[float, ...] = (0.5, 3.0)
    # The same for a further phase that the navigators do not show.
    residual_phase: tuple[float, ...] = (0.0,)
    gradient_delay_us: float = 0.0  # by which the gradient lags the ADC
    offset_mm: float = 0.0  # of the FOV centre from the isocentre, along the readout
    drift_hz: float = 0.0  # of the resonance frequency, from each repetition to the next

    @property
    def echo_spacing_us(self) -> int:
        return 2 * self.ramp_us + self.flat_top_us

    def get_lines(self, line_count: int) -> list[int]:
        """Return the acquired lines of a matrix of `line_count`, which include the centre."""
        first_line = round((1 - self.acquired_fraction) * line_count)
        return [line for line in range(first_line, line_count) if (line - line_count // 2) % self.acceleration == 0]

    def get_timing(self, column_count: int) -> EpiTiming:
        """Return the timing of a readout for a matrix of `column_count`."""
        dwell_us = (self.echo_spacing_us - 2 * self.delay_us) / (2 * column_count)
        return EpiTiming(self.ramp_us, self.flat_top_us, self.ramp_us, self.delay_us, 2 * column_count, dwell_us)


def simulate_epi_header(shape: tuple[int, ...], protocol: EpiProtocol, sequence_xml: str = "") -> bytes:
    """Return the XML header of a scan with `protocol`, of k-space with `shape` (repetition, slice, coil, y, x).

    `sequence_xml` holds further children of `sequenceParameters`, such as the diffusion weightings.
    """
    repetition_count, slice_count, _, line_count, column_count = shape
    lines = protocol.get_lines(line_count)
    fov_mm = _SLICE_THICKNESS_MM, protocol.pixel_mm * line_count, protocol.pixel_mm * column_count
    matrix, line_limits = (1, line_count, column_count), (lines[0], lines[-1])
    xml = make_header(matrix, fov_mm, 123.2e6, line_limits, protocol.acceleration, calibration_mode="separate").decode()
    limits = "".join(
        f"<{name}><minimum>0</minimum><maximum>{count - 1}</maximum><center>0</center></{name}>"
        for name, count in (("slice", slice_count), ("repetition", repetition_count))
    )
    echo_count = len(lines[:: protocol.shot_count])
    description = format_epi_description(protocol.get_timing(column_count), echo_count, len(_NAVIGATOR_POLARITIES))
    sequence = f"<TR>3000</TR><TE>60</TE><echo_spacing>{protocol.echo_spacing_us / 1000}</echo_spacing>{sequence_xml}"
    xml = xml.replace("</encodingLimits>", f"{limits}</encodingLimits>")
    xml = xml.replace("cartesian</trajectory>", f"epi</trajectory>{description}")
    return xml.replace("</encoding>", f"</encoding><sequenceParameters>{sequence}</sequenceParameters>").encode()


def simulate_epi_acquisitions(
    kspace: np.ndarray, protocol: EpiProtocol, reference_kspace: np.ndarray | None = None, seed: int = 0
) -> Iterator[Acquisition]:
    """Yield a noise scan, the reference of an accelerated scan, and the shots of each repetition and slice.

    Args:
        kspace: centred and fully sampled (repetition, slice, coil, y, x), without noise.
        reference_kspace: (slice, coil, y, x), for the reference and for the navigators, which precede any diffusion
            weighting. The default is the first repetition.
        seed: of the noise.
    """
    reference_kspace = kspace[0] if reference_kspace is None else reference_kspace
    coil_count, line_count, column_count = kspace.shape[2:]
    scanner = _Scanner(protocol, column_count, seed)
    for samples in scanner.add_noise(np.zeros((_NOISE_READOUT_COUNT, coil_count, 2 * column_count))):
        yield make_noise_readout(samples, sample_time_us=scanner.dwell_us)

    if protocol.acceleration > 1:
        first_line = line_count // 2 - protocol.reference_line_count // 2
        lines = list(range(first_line, first_line + protocol.reference_line_count))
        shot_count = protocol.acceleration if protocol.reference == "segmented" else 1
        for slice_index, static in enumerate(reference_kspace):
            if protocol.reference == "gre":
                readouts = scanner.acquire_gradient_echoes(static, lines)
            else:
                readouts = scanner.acquire_shots(static, static, lines, shot_count, 0)
            yield from scanner.label_readouts(readouts, 0, slice_index, ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)

    lines = protocol.get_lines(line_count)
    for repetition, volume in enumerate(kspace):
        for slice_index, (image, static) in enumerate(zip(volume, reference_kspace, strict=True)):
            readouts = scanner.acquire_shots(image, static, lines, protocol.shot_count, repetition * protocol.drift_hz)
            readouts[-1].set_flag(ismrmrd.ACQ_LAST_IN_SLICE)
            yield from scanner.label_readouts(readouts, repetition, slice_index)


class _Scanner:
    """The signal model is exp(-2 pi i k x). It integrates the gradient numerically, independently of the regridding."""

    def __init__(self, protocol: EpiProtocol, column_count: int, seed: int) -> None:
        self._protocol, self._generator = protocol, np.random.default_rng(seed)
        self._x = (np.arange(column_count) - column_count // 2) / column_count  # in FOVs
        self.dwell_us, sample_count = protocol.get_timing(column_count).dwell_us, 2 * column_count

        step_times_us = (np.arange(sample_count * _STEPS_PER_DWELL) + 0.5) * self.dwell_us / _STEPS_PER_DWELL
        corners_us = np.cumsum([0, protocol.ramp_us, protocol.flat_top_us, protocol.ramp_us]) - protocol.delay_us
        gradient = np.interp(step_times_us, corners_us, [0, 1, 1, 0])
        scale, step_us = column_count / gradient.sum(), self.dwell_us / _STEPS_PER_DWELL
        self._sample_times_us = self.dwell_us * (np.arange(sample_count) + 0.5)
        delayed_times_us = self._sample_times_us - protocol.gradient_delay_us
        kx = scale * np.interp(delayed_times_us, step_times_us + step_us / 2, gradient.cumsum()) - column_count / 2
        # The receiver moves the FOV centre with a constant frequency, as if the gradient were flat.
        demodulated_kx = scale * _STEPS_PER_DWELL * (np.arange(sample_count) + 0.5 - column_count)
        offset_fov = protocol.offset_mm / (protocol.pixel_mm * column_count)
        cycles = np.outer(self._x + offset_fov, kx) - offset_fov * demodulated_kx
        self._forward_encoding = np.exp(-2j * np.pi * cycles) / column_count**0.5  # (x, sample)

    def add_noise(self, samples: np.ndarray) -> np.ndarray:
        """Twofold oversampling doubles the variance of a sample."""
        return samples + self._protocol.noise_std * self._generator.standard_normal((*samples.shape, 2)) @ [1, 1j]

    def acquire_shots(
        self, kspace: np.ndarray, static_kspace: np.ndarray, lines: list[int], shot_count: int, frequency_hz: float
    ) -> list[Acquisition]:
        """Return interleaved shots of `lines` of `kspace` (coil, y, x), each after navigators of `static_kspace`."""
        protocol, centre_line, navigator_count = self._protocol, kspace.shape[1] // 2, len(_NAVIGATOR_POLARITIES)
        odd_even_phase = np.polynomial.polynomial.polyval(self._x, protocol.odd_even_phase)
        residual_phase = np.polynomial.polynomial.polyval(self._x, protocol.residual_phase)
        readouts = []
        for shot_lines in (lines[shot::shot_count] for shot in range(shot_count)):
            echo_lines = [centre_line] * navigator_count + shot_lines
            rows = np.concatenate([static_kspace[:, echo_lines[:navigator_count]], kspace[:, shot_lines]], 1)
            for echo, (line, projection) in enumerate(zip(echo_lines, self._project(rows), strict=True)):
                is_navigator, polarity = echo < navigator_count, 1 if echo % 2 else -1
                phase = polarity * (odd_even_phase + residual_phase * (not is_navigator)) / 2
                cycles = 1e-6 * frequency_hz * (protocol.echo_spacing_us * echo + self._sample_times_us)
                encoding = self._forward_encoding if polarity > 0 else self._forward_encoding.conj()
                samples = projection * np.exp(1j * phase) @ encoding * np.exp(2j * np.pi * cycles)
                readout = self._make_readout(samples, line)
                readout.idx.segment, readout.idx.average = int(polarity < 0), int(echo == navigator_count - 1)
                if polarity < 0:
                    readout.set_flag(ismrmrd.ACQ_IS_REVERSE)
                if is_navigator:
                    readout.set_flag(ismrmrd.ACQ_IS_PHASECORR_DATA)
                readouts.append(readout)
        return readouts

    def acquire_gradient_echoes(self, kspace: np.ndarray, lines: list[int]) -> list[Acquisition]:
        """Return `lines` of `kspace` (coil, y, x) as uniformly sampled forward readouts."""
        size = len(self._x)
        encoding = np.exp(-1j * np.pi * np.outer(self._x, np.arange(-size, size))) / size**0.5
        return list(map(self._make_readout, self._project(kspace[:, lines]) @ encoding, lines))

    def label_readouts(
        self, readouts: list[Acquisition], repetition: int, slice_index: int, flag: int | None = None
    ) -> list[Acquisition]:
        """Set the counters, the position and `flag` of `readouts`, and return them."""
        for readout in readouts:
            readout.idx.repetition, readout.idx.slice = repetition, slice_index
            readout.position[:] = self._protocol.offset_mm, 0, _SLICE_THICKNESS_MM * slice_index
            if flag is not None:
                readout.set_flag(flag)
        return readouts

    def _project(self, rows: np.ndarray) -> np.ndarray:
        """Transform `rows` (coil, line, kx) to (line, coil, x)."""
        return np.fft.fftshift(np.fft.ifft(np.fft.ifftshift(rows, -1), norm="ortho"), -1).swapaxes(0, 1)

    def _make_readout(self, samples: np.ndarray, line: int) -> Acquisition:
        readout = make_readout(self.add_noise(samples), sample_time_us=self.dwell_us)
        readout.idx.kspace_encode_step_1 = line
        return readout
