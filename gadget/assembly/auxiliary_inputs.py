"""Inputs from other files than the scan: noise, a reference scan, coil maps, B0 and B1 maps, and network weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import ismrmrd
import numpy as np
import torch
from ismrmrd import Acquisition
from torch import Tensor
from torch.nn.functional import interpolate

from gadget.assembly.assembler import AssembledFrame, assemble_frame, make_calibration, pool_noise
from gadget.assembly.frames import Frame
from gadget.assembly.grid import Grid
from gadget.assembly.sorting import sort_frames
from gadget.mrd.header import Header
from gadget.mrd.readouts import get_slice_position_mm, is_calibration, is_noise
from gadget.sources.b0_maps import B0Map
from zsdugp import Prior
from zsdugp.config.settings import Settings
from zsdugp.data.tensors import to_tensor
from zsdugp.errors import InputError
from zsdugp.operators.filters import resample_image
from zsdugp.operators.fourier import crop_or_pad
from zsdugp.qalas.matching import check_b1

Measurement = tuple[Header, list[Acquisition]]
_POSITION_TOLERANCE_MM = 1.0
_FOV_TOLERANCE, _B1_FOV_TOLERANCE = 0.02, 0.1  # relative


@dataclass
class AuxiliaryInputs:
    """The optional inputs. `reference` and `maps` are mutually exclusive."""

    noise: Measurement | None = None
    reference: Measurement | None = None
    maps: np.ndarray | None = None  # ([slice,] coil, y, x), or (coil, z, y, x) for a volume
    b1: np.ndarray | None = None  # ([slice or z,] y, x), over the image's field of view
    prior: Prior | None = None
    b0_map: B0Map | None = None
    b0_scan: Measurement | None = None  # the same scan with a shifted readout, instead of `b0_map`
    b0_frames: list[Frame] = field(init=False, default_factory=list)  # of `b0_scan`
    _reference_frames: list[Frame] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        if self.reference is not None and self.maps is not None:
            raise InputError("both a reference and coil maps were given; give one of them")
        if self.b0_scan is not None:
            if self.b0_map is not None:
                raise InputError("both a B0 map and a shifted scan were given; give one of them")
            self.b0_frames = sort_frames(*self.b0_scan)
        if self.noise is not None:
            header, readouts = self.noise
            self.noise = header, list(filter(is_noise, readouts))
            if not self.noise[1]:
                raise InputError("the noise file has no readout flagged as a noise measurement; give another")
        if self.reference is not None:
            header, readouts = self.reference
            # Its calibration lines, or else all its lines, are sorted as image data.
            lines = [line for line in readouts if is_calibration(line)] or readouts
            for line in lines:
                line.clear_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
            try:
                self._reference_frames = sort_frames(header, lines)
            except InputError as error:
                raise InputError(f"the reference cannot be used: {error}") from None

    def apply_to_frame(self, assembled: AssembledFrame, header: Header) -> AssembledFrame:
        """Return `assembled`, of a scan with `header`, with these inputs replacing its noise and calibration."""
        frame = assembled.frame
        if frame.bands and (self.reference is not None or self.maps is not None):
            raise InputError(
                "a multiband scan is calibrated by its own single-band reference; omit --reference and --maps"
            )
        if self.noise is not None:
            noise_header, scans = self.noise
            scans = [scan for scan in scans if scan.active_channels == frame.coil_count] or scans[:1]
            noise = pool_noise(scans, frame, noise_header)
            assert noise is not None
            channels = _match_channels("noise file", len(noise), noise_header, frame.coil_count, header)
            assembled = replace(assembled, noise=noise[channels])
        if self.reference is not None:
            calibration = self._assemble_reference(frame, self.reference[0])
            channels = _match_channels("reference", calibration.shape[1], self.reference[0], frame.coil_count, header)
            assembled = replace(assembled, calibration=calibration[:, channels])
        return assembled if self.maps is None else replace(assembled, calibration=None)

    def get_maps(self, assembled: AssembledFrame, shape: list[int]) -> Tensor | None:
        """Return the coil maps (coil, z, y, x) of `assembled`, resampled to `shape` (z, y, x) over its solved FOV."""
        if self.maps is None:
            return None
        frame = assembled.frame
        maps, index, grid = torch.from_numpy(self.maps), frame.key.slice, frame.grid
        if not frame.is_volume and maps.ndim > 1:
            maps = (maps[index] if maps.ndim == 4 and index < len(maps) else maps).unsqueeze(-3)
        if maps.ndim != 4 or len(maps) != frame.coil_count or not maps.isfinite().all():
            axes = "(coil, z, y, x)" if frame.is_volume else f"(coil, y, x), or (slice, coil, y, x) with slice {index}"
            raise InputError(
                f"the maps have shape {self.maps.shape}; save finite ones as {axes}, for {frame.coil_count} coils"
            )
        if not _is_proportional(maps.shape[1:], grid.solved_shape):
            # Maps from the raw k-space have its readout oversampling.
            *line_shape, width = grid.solved_shape
            oversampled_width = grid.encoded_shape[2] / grid.column_count * width
            if not _is_proportional(maps.shape[1:], (*line_shape, oversampled_width)):
                raise InputError(
                    f"the maps are {tuple(maps.shape[1:])} along (z, y, x), but the scan's FOV, with any phase "
                    f"oversampling, is {grid.solved_shape} voxels; save maps over that FOV, at any resolution"
                )
            maps = crop_or_pad(maps, (round(maps.shape[3] * width / oversampled_width),))
        return resample_image(maps, shape)

    def get_b1_map(self, frame: Frame, shape: list[int]) -> Tensor:
        """Return the relative B1 of `frame`, resampled to its image `shape` (z, y, x). Without a map it is 1."""
        if self.b1 is None:
            return torch.ones(shape)
        b1, index = check_b1(to_tensor("the B1 map", self.b1)), frame.key.slice
        if not frame.is_volume:
            b1 = (b1[index] if b1.ndim == 3 and index < len(b1) else b1)[None]
        if b1.ndim != 3 or not _is_proportional(b1.shape[1:], shape[1:], _B1_FOV_TOLERANCE):
            axes = "(z, y, x)" if frame.is_volume else "(y, x), or (slice, y, x) with every slice"
            raise InputError(
                f"the B1 map has shape {self.b1.shape}, and the image is {shape[1]} by {shape[2]} in y and x; "
                f"save the map in those proportions, over the same FOV, as {axes}"
            )
        return interpolate(b1[None, None], shape, mode="trilinear")[0, 0]

    def _assemble_reference(self, frame: Frame, reference_header: Header) -> Tensor:
        """Return the k-space (contrast, coil, z, y, x) of the reference slice at the position of `frame`."""
        line = frame.contrasts[0][0]

        def compute_distance(other: Frame) -> tuple[float, bool]:
            distance_mm = abs(get_slice_position_mm(other.contrasts[0][0]) - get_slice_position_mm(line))
            return distance_mm, other.key.slice != frame.key.slice

        reference_frame = min(self._reference_frames, key=compute_distance)
        reference = assemble_frame(reference_frame, reference_header, Settings(method="zero-fill"))
        reference_line = reference_frame.contrasts[0][0]
        reference_axes, axes = ([each.read_dir[:], each.phase_dir[:]] for each in (reference_line, line))
        distance_mm = np.linalg.norm(np.subtract(reference_line.position, line.position))
        if not np.allclose(reference_axes, axes, atol=0.01) or distance_mm > _POSITION_TOLERANCE_MM:
            raise InputError(
                f"the reference has no slice with the position and orientation of slice {line.idx.slice}; "
                "give one that does"
            )
        fov_mm, reference_fov_mm = _compute_solved_fov_mm(frame.grid), _compute_solved_fov_mm(reference_frame.grid)
        if len(fov_mm) != len(reference_fov_mm) or not np.allclose(fov_mm, reference_fov_mm, rtol=_FOV_TOLERANCE):
            raise InputError(
                f"the reference covers {reference_fov_mm} mm and the scan {fov_mm} mm; give one with the same FOV"
            )
        return make_calibration(reference.lines, frame.grid)


def _is_proportional(shape: Sequence[int], grid_shape: Sequence[float], tolerance: float = _FOV_TOLERANCE) -> bool:
    ratios = [size / grid_size for size, grid_size in zip(shape, grid_shape, strict=True) if grid_size > 1]
    return max(ratios) < (1 + tolerance) * min(ratios)


def _compute_solved_fov_mm(grid: Grid) -> list[int]:
    """Return the FOV of `grid.solved_shape` along each encoded axis."""
    axes = zip(grid.fov_mm, grid.solved_shape, grid.image_shape, strict=True)
    return [round(fov_mm * size / image_size) for fov_mm, size, image_size in axes if size > 1]


def _match_channels(
    input_name: str, input_count: int, input_header: Header, scan_count: int, scan_header: Header
) -> list[int]:
    """Return the input's channel for each channel of the scan, by coil name if both headers have unique names."""
    remedy = "give one acquired with the same coils"
    if input_count != scan_count:
        raise InputError(f"the {input_name} has {input_count} channels and the scan {scan_count}; {remedy}")
    input_coils, scan_coils = input_header.coil_names, scan_header.coil_names
    if not all(len(coils) == len(set(coils)) == scan_count for coils in (input_coils, scan_coils)):
        return list(range(scan_count))
    if set(input_coils) != set(scan_coils):
        raise InputError(f"the coil names of the {input_name} differ from those of the scan; {remedy}")
    return [input_coils.index(coil) for coil in scan_coils]
