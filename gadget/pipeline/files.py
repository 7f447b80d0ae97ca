"""The Python entry points for raw files, which `gadget` exports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ismrmrd
import numpy as np

from gadget.assembly.assembler import assemble_frame
from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
from gadget.assembly.frames import Frame
from gadget.assembly.sorting import LateReadoutError, sort_frames
from gadget.config import ScanSettings
from gadget.mrd.decoding import filter_acquisitions
from gadget.mrd.header import Header
from gadget.mrd.scan_settings import parse_header_with_settings
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.scan import reconstruct_scan
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.geometry import LPS_TO_RAS, compute_planes
from gadget.sinks.series import make_blank_series
from gadget.sources.b0_maps import read_b0_map
from gadget.sources.registry import open_scan
from gadget.sources.source import InputFile
from zsdugp.config.limits import check_size


@dataclass(frozen=True)
class KSpaceFrame:
    """One slice or volume at one time. The first four attributes are the arguments of `zsdugp.reconstruct`.

    Attributes:
        kspace: complex64 (contrast, coil, z, y, x), centred, averaged, and without readout oversampling.
        mask: boolean (contrast, z, y, x).
        calibration: the separate reference scan (contrast, coil, z, y, x), or None.
        noise: the noise scan (coil, sample) at the bandwidth of `kspace`, or None.
        affine: (4, 4), from the index (x, y, z) of the image of `kspace` to RAS coordinates in mm, as in NIfTI.
        counters: the ISMRMRD counters `space`, `repetition`, `set`, `phase` and `slice`.
        caipi_shifts: of a multiband slice group, for `zsdugp.reconstruct`, whose image then has the slices along z.
    """

    kspace: np.ndarray
    mask: np.ndarray
    calibration: np.ndarray | None
    noise: np.ndarray | None
    affine: np.ndarray
    counters: dict[str, int]
    caipi_shifts: list[float] | None = None


def read_kspace(path: str | Path, **setting_values: Any) -> list[KSpaceFrame]:
    """Read a raw file of any supported format, with the corrections that `zsdugp recon` applies before it solves.

    Args:
        path: the raw file.
        **setting_values: settings by name, such as `centre_line=96`.

    Raises:
        InputError: the file is missing, damaged or unsupported.
    """
    header_xml, acquisitions = _open_file(path)
    header, settings = parse_header_with_settings(header_xml, ScanSettings(**setting_values))
    frames = sort_frames(header, preprocess_acquisitions(header_xml, acquisitions, settings))
    blank_settings = settings.replace(matrix="auto")
    images = [next(make_blank_series([frame], blank_settings)) for frame in frames]
    first_planes = [plane for plane in compute_planes(images) if plane.index == 0]
    return [
        _convert_frame(frame, header, settings, plane.first_voxel, plane.steps)
        for frame, plane in zip(frames, first_planes, strict=True)
    ]


def reconstruct_file(
    path: str | Path, dtype: type[np.number] = np.complex64, b0_map: str | Path | None = None, **setting_values: Any
) -> list[ismrmrd.Image]:
    """Return the images of `zsdugp recon --complex`, each with `data` (1, z, y, x), its geometry and `meta`.

    Args:
        path: a raw file of any supported format.
        dtype: `numpy.complex64`, or `numpy.float32` for magnitudes.
        b0_map: a file as for `--b0-map`, to correct the distortion with.
        **setting_values: settings by name, such as `method="pocs"`.

    Raises:
        InputError: the file is missing, damaged or unsupported.
    """
    header_xml, acquisitions = _open_file(path)
    inputs = AuxiliaryInputs(b0_map=None if b0_map is None else read_b0_map(Path(b0_map)))
    request = ScanRequest.from_xml(header_xml, ScanSettings(**setting_values), dtype=dtype, auxiliary_inputs=inputs)
    try:
        return list(reconstruct_scan(request, acquisitions))
    except LateReadoutError:
        if not request.settings.streaming or not Path(path).is_file():
            raise
    return reconstruct_file(path, dtype, b0_map, **(setting_values | {"streaming": False}))


def _open_file(path: str | Path) -> tuple[bytes, Iterable[ismrmrd.Acquisition]]:
    header, items = open_scan(InputFile(Path(path)))
    return header.body, list(filter_acquisitions(items)) if isinstance(items, list) else filter_acquisitions(items)


def _convert_frame(
    frame: Frame, header: Header, settings: ScanSettings, first_voxel: np.ndarray, steps: np.ndarray
) -> KSpaceFrame:
    """`first_voxel` (3,) and `steps` (3, 3) locate the output image of `frame`, after cropping and mirroring."""
    assembled, grid = assemble_frame(frame, header, settings), frame.grid
    check_size(len(frame.contrasts), frame.coil_count, grid.solved_shape)
    kspace, mask = assembled.lines.to_dense(grid.solved_shape)
    centre = first_voxel + (np.array(grid.image_shape[::-1]) // 2) @ steps
    sizes = np.array(grid.solved_shape[::-1])
    steps = steps * np.where((sizes > 1) & header.conventions.flips_images, -1, 1)[:, None]
    if frame.bands:
        steps[2] = np.subtract(frame.bands[1].position, frame.bands[0].position)
    affine = np.eye(4)
    affine[:3] = np.transpose([*steps, centre - (sizes // 2) @ steps])
    calibration, noise = (None if each is None else each.numpy() for each in (assembled.calibration, assembled.noise))
    return KSpaceFrame(
        kspace.numpy(), mask.numpy(), calibration, noise, LPS_TO_RAS @ affine, frame.key._asdict(), frame.caipi_shifts
    )
