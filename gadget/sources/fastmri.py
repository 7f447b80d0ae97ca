"""fastMRI files, as a header and readouts.

The layouts and crops follow `fastmri/data/transforms.py` in https://github.com/facebookresearch/fastMRI and
`prostate_t2_recon.py` in https://github.com/cai2r/fastMRI_prostate.
"""

import h5py
import ismrmrd
import numpy as np
from ismrmrd import Acquisition

from gadget.mrd.builders import make_header
from gadget.mrd.header import EncodingSpace, parse_header
from gadget.mrd.protocol import Message, MessageId
from gadget.sources.hdf5_files import is_hdf5_file, open_hdf5
from gadget.sources.kspace_arrays import check_stack_shape, make_slice_readouts
from gadget.sources.source import InputFile, Source
from zsdugp.config.limits import check_memory
from zsdugp.errors import InputError


def _detect_fastmri(file: InputFile) -> bool:
    if not is_hdf5_file(file):
        return False
    with file.watchdog(), open_hdf5(file.path) as hdf5_file:
        return "kspace" in hdf5_file and "dataset" not in hdf5_file


def _read_items(file: InputFile) -> list[Acquisition | Message]:
    with file.watchdog(), open_hdf5(file.path) as hdf5_file:
        header_xml, readouts = _convert_kspace(hdf5_file)
    return [Message(MessageId.HEADER, header_xml), *readouts]


def _convert_kspace(file: h5py.File) -> tuple[bytes, list[Acquisition]]:
    """Return the XML header and readouts. Only prostate scans have the average axis."""
    kspace, reference = file["kspace"], file.get("calibration_data")
    if getattr(kspace, "ndim", 0) not in (3, 4, 5) or kspace.dtype.kind != "c":
        raise InputError(
            "its kspace is not complex ([average,] slice, [coil,] readout, phase); use this fastMRI layout"
        )
    shape = kspace.shape if kspace.ndim > 3 else (len(kspace), 1, *kspace.shape[1:])
    average_count, slice_count, coil_count, sample_count, line_count = (1, *shape)[-5:]
    check_stack_shape((slice_count, average_count, coil_count, 1, line_count, sample_count))
    check_memory(kspace.shape, kspace.dtype.itemsize)
    space = parse_header(bytes(np.ravel(file["ismrmrd_header"][()])[0])).spaces[0] if "ismrmrd_header" in file else None
    is_prostate = kspace.ndim == 5
    if is_prostate and ("coil_sens_maps" in file or (space and space.trajectory != "cartesian")):
        raise InputError("this is a fastMRI prostate diffusion scan, whose EPI is not supported; give the T2 scan")
    if reference is not None:
        _check_reference(reference, (slice_count, coil_count, sample_count, line_count))

    encoded_matrix = np.array([1, line_count, sample_count])
    recon_matrix, voxel_mm = _plan_crop(encoded_matrix, space, is_prostate)
    fov_mm = encoded_matrix * voxel_mm
    if is_prostate and space and all(space.encoded.fov_mm[1:] + space.recon.fov_mm[1:]):
        fov_mm[1] = space.encoded.fov_mm[1]  # the phase resolution is reduced, and the skipped lines are not stored
    # fastMRI's crop starts at (N - n) // 2, and zsdugp's at N // 2 - n // 2, which is one later for even N and odd n.
    full_matrix = np.rint(fov_mm / voxel_mm)
    shift_fraction = (full_matrix % 2 == 0) * (recon_matrix % 2) / full_matrix

    def make_readouts(planes: np.ndarray, slice_index: int) -> list[Acquisition]:
        """Return the readouts of `planes` ([coil,] readout, phase)."""
        planes = planes.swapaxes(-1, -2).reshape(1, coil_count, 1, planes.shape[-1], planes.shape[-2])
        if shift_fraction.any():
            ky, kx = (np.arange(size) - size // 2 for size in planes.shape[-2:])
            planes = planes * np.exp(-2j * np.pi * (ky[:, None] * shift_fraction[1] + kx * shift_fraction[2]))
        return list(make_slice_readouts(planes, slice_index, voxel_mm[0]))

    readouts = []
    for slice_index in range(slice_count):
        reference_readouts = [] if reference is None else make_readouts(reference[slice_index], slice_index)
        for readout in reference_readouts:
            readout.set_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
            readout.idx.kspace_encode_step_1 += line_count // 2 - len(reference_readouts) // 2
        readouts += reference_readouts
        for average in range(average_count):
            for readout in make_readouts(kspace[(average, slice_index) if is_prostate else slice_index], slice_index):
                readout.idx.average = average
                readouts.append(readout)
    mode = "embedded" if reference is None else "separate"
    recon = recon_matrix, recon_matrix * voxel_mm
    return make_header(encoded_matrix, fov_mm, recon=recon, calibration_mode=mode), readouts


def _check_reference(reference: h5py.Dataset, expected_shape: tuple[int, int, int, int]) -> None:
    shape = getattr(reference, "shape", ())
    is_valid = len(shape) == 4 and shape[:2] == expected_shape[:2] and reference.dtype.kind == "c"
    if not is_valid or not all(0 < size <= limit for size, limit in zip(shape, expected_shape, strict=True)):
        raise InputError(
            f"its calibration_data has shape {shape}; save complex (slice, coil, readout, phase) "
            f"within {expected_shape}"
        )


def _plan_crop(
    encoded_matrix: np.ndarray, space: EncodingSpace | None, is_prostate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image matrix and the voxel size in mm, both (z, y, x)."""
    if space is None:
        return encoded_matrix, np.ones(3)
    stated_matrix = np.array([1, *space.recon.matrix[1:]])
    voxel_mm = np.where(space.recon.fov_mm, space.recon.fov_mm / stated_matrix, 1)
    if is_prostate and all(space.encoded.fov_mm[1:] + space.recon.fov_mm[1:]):
        return np.minimum([1, stated_matrix[1], encoded_matrix[2]], stated_matrix), voxel_mm
    if encoded_matrix[1] < stated_matrix[1]:  # fastMRI crops a narrow scan to a square
        stated_matrix[1:] = encoded_matrix[1]
    return np.minimum(encoded_matrix, stated_matrix), voxel_mm


SOURCE = Source("fastMRI", _detect_fastmri, _read_items)
