"""Builders of a standard XML header and acquisitions, for input formats that have neither."""

from collections.abc import Iterable, Mapping
from typing import Any

import ismrmrd
import numpy as np

DIRECTION_FIELDS = ("read_dir", "phase_dir", "slice_dir")
_MEASUREMENT_ID = "0_0_0_1"


def make_header(
    matrix: Iterable[int],
    fov_mm: Iterable[float],
    frequency_hz: float = 0,
    lines: tuple[int, int] | None = None,
    acceleration: int = 1,
    recon: tuple[Iterable[int], Iterable[float]] | None = None,
    parameters: Mapping[str, float] | None = None,
    calibration_mode: str = "embedded",
) -> bytes:
    """Return the XML header of a Cartesian scan, with the centre of k-space at `n // 2`.

    Args:
        matrix: The encoded matrix (z, y, x).
        fov_mm: The encoded FOV (z, y, x).
        frequency_hz: The proton resonance frequency, or 0 if it is unknown.
        lines: The first and last acquired line along y. The default is the whole matrix.
        acceleration: The parallel imaging factor along y.
        recon: The matrix and FOV of the image. The default is the encoded ones.
        parameters: User parameters, by name.
        calibration_mode: The ISMRMRD `calibrationMode`, such as "embedded" or "separate".
    """
    matrix, fov_mm = list(matrix), list(fov_mm)
    first, last = lines or (0, matrix[1] - 1)
    entries = "".join(
        f"<userParameterDouble><name>{name}</name><value>{value}</value></userParameterDouble>"
        for name, value in (parameters or {}).items()
    )
    user_parameters = f"<userParameters>{entries}</userParameters>" if entries else ""
    # Formatted as text, since the XML serialiser of the ismrmrd in Gadgetron's images fails.
    # Gadgetron's NoiseAdjustGadget needs the first two elements.
    return f"""<?xml version="1.0"?>
<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">
  <measurementInformation>
    <measurementID>{_MEASUREMENT_ID}</measurementID><patientPosition>HFS</patientPosition>
  </measurementInformation>
  <acquisitionSystemInformation>
    <relativeReceiverNoiseBandwidth>1</relativeReceiverNoiseBandwidth>
  </acquisitionSystemInformation>
  <experimentalConditions><H1resonanceFrequency_Hz>{frequency_hz:.0f}</H1resonanceFrequency_Hz></experimentalConditions>
  <encoding>
    <encodedSpace>{_format_space(matrix, fov_mm)}</encodedSpace>
    <reconSpace>{_format_space(*(recon or (matrix, fov_mm)))}</reconSpace>
    <encodingLimits>
      <kspace_encoding_step_1>
        <minimum>{first}</minimum><maximum>{last}</maximum><center>{matrix[1] // 2}</center>
      </kspace_encoding_step_1>
      <kspace_encoding_step_2>
        <minimum>0</minimum><maximum>{matrix[0] - 1}</maximum><center>{matrix[0] // 2}</center>
      </kspace_encoding_step_2>
    </encodingLimits>
    <trajectory>cartesian</trajectory>
    <parallelImaging>
      <accelerationFactor>
        <kspace_encoding_step_1>{acceleration}</kspace_encoding_step_1>
        <kspace_encoding_step_2>1</kspace_encoding_step_2>
      </accelerationFactor>
      <calibrationMode>{calibration_mode}</calibrationMode>
    </parallelImaging>
  </encoding>{user_parameters}
</ismrmrdHeader>
""".encode()


def is_generated_header(header_xml: bytes) -> bool:
    """Return whether `make_header` wrote `header_xml`, in which case its patient position is a placeholder."""
    return f"<measurementID>{_MEASUREMENT_ID}</measurementID><patientPosition>HFS<".encode() in header_xml


def _format_space(matrix: Iterable[int], fov_mm: Iterable[float]) -> str:
    sizes, lengths = ("<x>{2}</x><y>{1}</y><z>{0}</z>".format(*values) for values in (matrix, fov_mm))
    return f"<matrixSize>{sizes}</matrixSize><fieldOfView_mm>{lengths}</fieldOfView_mm>"


def make_readout(samples: np.ndarray, **fields: Any) -> ismrmrd.Acquisition:
    """Return an acquisition of `samples` (coil, sample), with the header `fields`.

    By default, the echo is at the central sample and the direction vectors are the scanner's axes.
    """
    directions = {"read_dir": (1, 0, 0), "phase_dir": (0, 1, 0), "slice_dir": (0, 0, 1)}
    fields = {"center_sample": samples.shape[1] // 2, **directions, **fields}
    return ismrmrd.Acquisition.from_array(np.ascontiguousarray(samples, np.complex64), **fields)


def make_noise_readout(samples: np.ndarray, **fields: Any) -> ismrmrd.Acquisition:
    """Return a noise measurement of `samples` (coil, sample), with the header `fields`."""
    readout = make_readout(samples, **fields)
    readout.set_flag(ismrmrd.ACQ_IS_NOISE_MEASUREMENT)
    return readout
