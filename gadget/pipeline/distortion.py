"""B0 distortion correction of a solved frame: the field at its voxels, and the bandwidth of its readouts."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.ndimage import map_coordinates
from torch import Tensor

from gadget.assembly.assembler import assemble_frame
from gadget.assembly.frames import Frame
from gadget.pipeline.request import ScanRequest
from gadget.preprocessing.acquisitions import REVERSE
from gadget.sinks.geometry import LPS_TO_RAS, compute_planes
from gadget.sinks.series import make_blank_series
from gadget.sources.b0_maps import B0Array, B0Polynomial
from zsdugp.config.settings import Settings
from zsdugp.data.tensors import to_tensor
from zsdugp.distortion.correction import CONSTANTS, check_field, find_object, undo_displacement
from zsdugp.distortion.estimation import fit_field
from zsdugp.errors import InputError
from zsdugp.operators.fourier import crop_or_pad, mirror_grid, to_image

_FOV_TOLERANCE = 0.03  # relative


def correct_frames(images: Tensor, frames: list[Frame], request: ScanRequest) -> tuple[Tensor, list[dict[str, float]]]:
    """Return `images` (frame, contrast, z, y, x), corrected if `request` has a field, and each frame's tuning."""
    if request.auxiliary_inputs.b0_map is None and request.auxiliary_inputs.b0_scan is None:
        return images, [{} for _ in frames]
    pairs = [_correct_frame(image, frame, request) for image, frame in zip(images, frames, strict=True)]
    return torch.stack([image for image, _ in pairs]), [{"b0_max_displacement": pixels} for _, pixels in pairs]


def _correct_frame(images: Tensor, frame: Frame, request: ScanRequest) -> tuple[Tensor, float]:
    """Return the corrected `images` (contrast, z, y, x), and the largest displacement of the object in pixels."""
    inputs = request.auxiliary_inputs
    if frame.is_empty:
        return images, 0
    if frame.space.epi is not None:
        raise InputError("B0 correction acts along the readout, but EPI is distorted along y; omit the B0 input")
    is_diffusion = request.header.diffusion.get_weighting(frame.contrasts[0][0]) is not None
    if is_diffusion and frame.coil_count > 1 and not request.settings.independent_volumes:
        raise InputError("B0 correction cannot follow the joint denoising of diffusion scans; set independent_volumes")
    shape, is_object = tuple(images.shape[1:]), find_object(images[0])
    bandwidth_hz = _compute_bandwidth_hz(frame, request)  # of the image's FOV
    if isinstance(inputs.b0_map, B0Polynomial):
        field_hz = inputs.b0_map.evaluate_hz(_compute_positions_mm(frame, request))
    elif isinstance(inputs.b0_map, B0Array):
        check_field(to_tensor("the B0 map", inputs.b0_map.values_hz), bandwidth_hz / frame.grid.image_shape[2])
        if inputs.b0_map.affine is None:
            field_hz = _resample_over_fov(_select_array(inputs.b0_map, frame, request), shape)
        else:
            field_hz = _resample_by_affine(inputs.b0_map, _compute_positions_mm(frame, request), is_object.numpy())
    else:
        field_hz = _resample_over_fov(_estimate_field(frame, request, bandwidth_hz), shape)
    displacement = torch.from_numpy(field_hz * shape[2] / bandwidth_hz).float().nan_to_num(math.inf)
    polarities = torch.tensor([-1 if readouts[0].flags & REVERSE else 1 for readouts in frame.contrasts])
    corrected = undo_displacement(images, polarities[:, None, None, None] * displacement)
    return corrected, float(displacement.where(is_object, 0).abs().max())


def _compute_bandwidth_hz(frame: Frame, request: ScanRequest) -> float:
    grid, dwell_us = frame.grid, frame.contrasts[0][0].sample_time_us
    pixel_count = grid.column_count * grid.image_shape[2] / grid.solved_shape[2]  # acquired pixels in the image's FOV
    if request.settings.pixel_bandwidth_hz:
        return request.settings.pixel_bandwidth_hz * pixel_count
    if grid.was_cropped or not 0 < dwell_us < math.inf:
        raise InputError("the scan has no valid dwell time, which B0 correction needs; give pixel_bandwidth_hz")
    return 1e6 / (dwell_us * grid.encoded_shape[2]) * pixel_count


def _compute_positions_mm(frame: Frame, request: ScanRequest) -> np.ndarray:
    """Return the coordinates (z, y, x, 3) of the output voxels of `frame`."""
    if not all(frame.space.encoded.fov_mm[1:]):
        raise InputError("the scan gives no FOV, so a NIfTI or polynomial B0 map cannot be located; give a NumPy map")
    plane = compute_planes([next(make_blank_series([frame], request.settings))])[0]
    indices = np.indices(request.settings.get_image_shape(frame.grid.image_shape))
    return plane.first_voxel + np.moveaxis(indices[::-1], 0, -1) @ plane.steps


def _select_array(b0_map: B0Array, frame: Frame, request: ScanRequest) -> np.ndarray:
    """Return the values (z, y, x) of `frame`, after checking them against its FOV."""
    values, grid = b0_map.values_hz, frame.grid
    if frame.is_volume:
        is_valid = values.ndim == 3
    else:
        values = values[None] if values.ndim == 2 else values
        slice_count = max(frame.space.plan.slice_count, frame.key.slice + 1)
        is_valid = values.ndim == 3 and len(values) >= slice_count
        values = values[frame.key.slice, None] if is_valid else values
    if not is_valid:
        axes = "(z, y, x)" if frame.is_volume else "(y, x), or (slice, y, x) with every slice"
        raise InputError(f"the B0 map has shape {b0_map.values_hz.shape}; save it as {axes}")
    axes_slice = slice(0 if frame.is_volume else 1, None)
    sizes, fov_mm = np.array(values.shape)[axes_slice], np.array(grid.fov_mm)[axes_slice]
    if b0_map.voxel_mm is not None and b0_map.voxel_mm.shape == (3,):
        map_fov_mm = sizes * b0_map.voxel_mm[axes_slice]
        if not np.allclose(map_fov_mm, fov_mm, rtol=_FOV_TOLERANCE):
            raise InputError(
                f"the B0 map covers {map_fov_mm.round().tolist()} mm and the image {fov_mm.round().tolist()} mm; "
                "save it over the same FOV, or as NIfTI"
            )
        return values
    references = (grid.image_shape, request.settings.get_image_shape(grid.image_shape), grid.fov_mm)
    ratios = (np.array(reference)[axes_slice] / sizes for reference in references)
    if not any(np.ptp(ratio) < _FOV_TOLERANCE * ratio.min() for ratio in ratios):
        raise InputError(
            f"the B0 map has shape {b0_map.values_hz.shape} and the image {grid.image_shape[axes_slice]}, so their "
            "FOVs or axis orders differ; save it over the image's FOV, with `voxel_mm` in a .npz, or as NIfTI"
        )
    return values


def _resample_over_fov(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `values` (z, y, x) on a grid of `shape` over the same FOV, with both origins at `n // 2`."""
    if values.shape == shape:
        return values
    axes = ((np.arange(new) - new // 2) * old / new + old // 2 for old, new in zip(values.shape, shape, strict=True))
    return _interpolate_field(values, np.array(np.meshgrid(*axes, indexing="ij")))


def _resample_by_affine(b0_map: B0Array, positions_mm: np.ndarray, is_object: np.ndarray) -> np.ndarray:
    assert b0_map.affine is not None
    transform = np.linalg.solve(b0_map.affine, LPS_TO_RAS)
    indices = (positions_mm @ transform[:3, :3].T + transform[:3, 3])[..., ::-1]
    sizes = np.array(b0_map.values_hz.shape)
    is_outside = (abs(indices - (sizes - 1) / 2) > sizes / 2 + 0.01).any(-1)
    if (fraction := is_outside[is_object].sum() / max(is_object.sum(), 1)) > CONSTANTS.max_invalid_fraction:
        raise InputError(
            f"{fraction:.0%} of the object lies outside the FOV of the B0 map; give a map that covers it, "
            "with its affine in the scan's coordinates"
        )
    return _interpolate_field(b0_map.values_hz, np.moveaxis(indices, -1, 0))


def _interpolate_field(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values` at `indices` (3, ...). Linear interpolation would give the Jacobian, and so the image, steps."""
    if len(values) == 1:
        values, indices = values[0], indices[1:]
    margin = 4  # of a linear extension, which keeps the gradient at the edges
    padded = np.pad(values.astype(float), margin, "reflect", reflect_type="odd")
    return map_coordinates(padded, indices + margin, order=2, mode="nearest")


def _estimate_field(frame: Frame, request: ScanRequest, bandwidth_hz: float) -> np.ndarray:
    """Return the field (z, y, x) over the image's FOV, from `frame` and the same slice of the shifted scan."""
    grid, shift_us, inputs = frame.grid, request.settings.b0_shift_us, request.auxiliary_inputs
    if not shift_us:
        raise InputError("a shifted scan was given, but b0_shift_us is 0; give the delay of its readout")

    def get_geometry(each: Frame) -> tuple[object, ...]:
        readout = each.contrasts[0][0]
        vectors = np.round([readout.position[:], readout.read_dir[:], readout.phase_dir[:]], 1).tolist()
        return each.key.slice, each.coil_count, each.grid.solved_shape, each.grid.fov_mm, vectors

    shifted = next((other for other in inputs.b0_frames if get_geometry(other) == get_geometry(frame)), None)
    if shifted is None:
        raise InputError(
            f"the shifted scan has no slice with the matrix, FOV, position and coils of slice {frame.key.slice}; "
            "repeat the scan with only its readout shifted"
        )
    settings = Settings(method="zero-fill")
    frames = (replace(each, contrasts=each.contrasts[:1]) for each in (frame, shifted))
    kspaces = (assemble_frame(each, request.header, settings).lines.to_dense(grid.solved_shape)[0] for each in frames)
    first, second = (to_image(kspace[0]) for kspace in kspaces)
    if request.header.conventions.flips_images:  # these samples are conjugated too
        first, second = mirror_grid(first).conj(), mirror_grid(second).conj()
    field_hz = fit_field(first, second, shift_us, bandwidth_hz / grid.image_shape[2])
    return crop_or_pad(field_hz, grid.image_shape).numpy()
