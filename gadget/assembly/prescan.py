"""The images of a prescan that both the array and the body coil received."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from ismrmrd import Acquisition

from gadget.assembly.frames import Frame
from gadget.mrd.header import Header
from gadget.mrd.readouts import compute_energy, get_directions, get_line_counters, trim_readout
from zsdugp.calibration.receive_field.from_prescan import reconstruct_prescan
from zsdugp.calibration.receive_field.voxels import Volume
from zsdugp.errors import InputError
from zsdugp.operators.fourier import mirror_grid

_MAX_BODY_CHANNEL_COUNT = 2
# In lines or samples. The peak of k-space can be one line from its centre, and an even axis has one unpaired line.
_MIN_RADIUS, _MAX_RADIUS, _MAX_ASYMMETRY = 3, 32, 3
# Every line within this fraction of the radii must be present. An elliptical scan lacks those near 1.
_COMPLETE_RADIUS = 0.8

_Lines = dict[tuple[int, int], Acquisition]  # by the counters (z, y)


def assemble_prescan(readouts: Sequence[Acquisition], frame: Frame, header: Header) -> dict[int, list[Volume]]:
    """Return the magnitudes of the array and of the body coil, by slice counter.

    Args:
        readouts: all those flagged as a surface coil correction scan.
        frame: any frame of the scan, which has the array's channels.
        header: the encoding space that `readouts` name gives their FOV.

    Raises:
        InputError: the prescan is incomplete, or its geometry is unknown.
    """
    receivers: dict[tuple[int, int], dict[int, _Lines]] = defaultdict(lambda: defaultdict(dict))
    for readout in readouts:
        slices = receivers[readout.active_channels, readout.idx.set]
        slices[readout.idx.slice][get_line_counters(readout)] = readout
    # Siemens gives the array set 0 and the body coil set 1, which tells them apart if both have two channels.
    keys = sorted(receivers, key=lambda key: (key[0] != frame.coil_count, key[1]))
    if len(keys) != 2 or keys[0][0] != frame.coil_count or keys[1][0] > _MAX_BODY_CHANNEL_COUNT:
        raise InputError(f"it does not have one pass each of the scan's {frame.coil_count} channels and the body coil")
    array, body = (receivers[key] for key in keys)
    if array.keys() != body.keys() or any(array[index].keys() != body[index].keys() for index in array):
        raise InputError("the array and the body coil have different lines")
    if not all(np.isfinite(readout.data).all() for readout in readouts):
        raise InputError("it holds NaN or infinite samples")
    return {index: _assemble_slice(array[index], body[index], frame, header) for index in array}


def _assemble_slice(array: _Lines, body: _Lines, frame: Frame, header: Header) -> list[Volume]:
    peak = max(array.values(), key=compute_energy)
    counters, centre = np.array(list(array)), np.array(get_line_counters(peak))
    below, above = centre - counters.min(0), counters.max(0) - centre
    is_volume, (samples, echo) = bool(below[0] or above[0]), trim_readout(peak)
    radii = np.minimum([*np.minimum(below, above), min(echo, samples.shape[1] - 1 - echo)], _MAX_RADIUS)
    offsets = np.stack(np.meshgrid(*(np.arange(-each, each + 1) for each in radii[:2]), indexing="ij"), -1)
    offsets = offsets[np.linalg.norm(offsets / radii[:2].clip(1), axis=-1) < _COMPLETE_RADIUS]
    is_truncated = abs(below - above).max() > _MAX_ASYMMETRY or radii[1 - is_volume :].min() < _MIN_RADIUS
    if is_truncated or any(tuple(line) not in array for line in centre + offsets):
        raise InputError("some of its lines are missing")
    fov_mm, images = _get_fov_mm(peak, is_volume, frame, header), []
    for lines in (array, body):
        image = reconstruct_prescan(torch.from_numpy(_place_lines(lines, centre, radii)))
        image = mirror_grid(image) if header.conventions.flips_images else image
        steps = compute_voxel_steps(peak, fov_mm, image.shape)
        images.append(Volume.from_centre(image, torch.tensor(peak.position[:]), steps))
    return images


def _place_lines(lines: _Lines, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the k-space (coil, z, y, x) within `radii` (z, y, x) of the echoes and of the counters `centre`."""
    kspace = np.zeros((next(iter(lines.values())).active_channels, *2 * radii + 1), np.complex64)
    for counters, readout in lines.items():
        if (abs(offsets := counters - centre) <= radii[:2]).all():
            (samples, echo), (z, y) = trim_readout(readout), offsets + radii[:2]
            if not radii[2] <= echo < samples.shape[1] - radii[2]:
                raise InputError("its readouts differ in length")
            kspace[:, z, y] = samples[:, echo - radii[2] : echo + radii[2] + 1]
    return kspace


def _get_fov_mm(readout: Acquisition, is_volume: bool, frame: Frame, header: Header) -> tuple[float, ...]:
    """Return the encoded FOV (z, y, x) of the prescan line `readout`."""
    line, grid, index = frame.contrasts[0][0], frame.grid, readout.encoding_space_ref
    if readout.patient_table_position[:] != line.patient_table_position[:]:
        raise InputError("the table has moved since")
    if index != frame.key.space:
        if index < len(header.spaces) and all(fov_mm := header.spaces[index].encoded.fov_mm):
            return fov_mm
    elif is_volume == frame.is_volume and np.allclose(readout.read_dir, line.read_dir, atol=0.01):
        depth, height, width = np.array(grid.fov_mm) * grid.solved_shape / grid.image_shape
        return depth, height, width * grid.encoded_shape[2] / grid.column_count
    raise InputError(f"encoding space {index} of the header does not give its FOV")


def compute_voxel_steps(readout: Acquisition, fov_mm: Sequence[float], shape: Sequence[int]) -> torch.Tensor:
    """Return `Volume.steps` of an image of `shape` over `fov_mm`, both (z, y, x), with the directions of `readout`."""
    directions = get_directions(readout)
    lengths_mm = np.where(fov_mm, fov_mm, shape) / shape
    return torch.tensor((np.eye(3) if directions is None else directions)[::-1] * lengths_mm[:, None]).float()
