"""NIfTI-1 files."""

import gzip
import zlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

import zsdugp
from gadget.mrd.header import parse_header
from gadget.sinks import bids
from gadget.sinks.acquisition_attributes import PHASE_ENCODING_SIGN
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.geometry import LPS_TO_RAS, compute_planes, get_array_shape, group_into_stacks
from gadget.sinks.spool import AnyImage
from zsdugp.errors import OutputError

_TOLERANCE_MM = 0.05
_DESCRIP_BYTES = slice(148, 228)  # the header field `descrip`
_XFORM_SCANNER_ANAT = 1


def write_images(path: Path, images: Sequence[AnyImage], scan: ScanIdentity) -> None:
    """Write `images` to `path` as (x, y, z), with a fourth axis for contrasts, phases, sets and repetitions."""
    import nibabel

    stacks = group_into_stacks(images)
    # The array only gives the header its shape and type. The pixels are written image by image.
    array = np.broadcast_to(np.zeros((), images[0].data.dtype), get_array_shape(stacks)).T
    affine = _compute_affine(stacks)
    volume = nibabel.Nifti1Image(array if len(stacks) > 1 else array[..., 0], affine)
    volume.set_sform(affine, _XFORM_SCANNER_ANAT)
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    if np.allclose(axes.T @ axes, np.eye(3), atol=1e-3):  # a quaternion cannot shear
        volume.set_qform(affine, _XFORM_SCANNER_ANAT)
    volume.header.set_xyzt_units("mm")
    volume.header.set_dim_info(freq=0, phase=1, slice=2)
    meta = images[0].meta
    slope = 1 / float(meta.get("zsdugp_scale") or 1) if array.dtype.kind in "iu" else 1
    volume.header.set_slope_inter(slope, 0 - slope * float(meta.get("zsdugp_offset") or 0))
    is_epi_series = PHASE_ENCODING_SIGN in meta and len(stacks) == len({image.repetition for image in images}) > 1
    if is_epi_series and (repetition_time_s := bids.get_repetition_time_s(parse_header(scan.header.body))):
        volume.header["pixdim"][4] = repetition_time_s
        volume.header.set_xyzt_units("mm", "sec")
    methods = (name for image in images for name in str(image.meta.get("zsdugp_method")).split("+"))
    content = "+".join(dict.fromkeys(methods))
    if "zsdugp_quantity" in meta:
        content += f", {meta['zsdugp_quantity']} [{meta.get('zsdugp_unit')}]"
    if "zsdugp_extra_series" in meta:
        content += f", {meta['zsdugp_extra_series']}"
    if "NORM" in meta.get("ImageProcessingHistory", ()):
        content += ", normalised"
    volume.header["descrip"] = f"zsdugp {zsdugp.__version__}, {content}, not for diagnosis"[:79]
    for comment in (f"{meta.get('zsdugp_settings')}", scan.fingerprint):
        volume.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", comment.encode()))
    volume.update_header()
    is_compressed = path.suffix.lower() == ".gz"
    with (
        path.open("wb") as raw_file,
        gzip.GzipFile("", "wb", 1, raw_file, mtime=0) if is_compressed else nullcontext(raw_file) as file,
    ):
        volume.header.write_to(file)
        file.write(bytes(volume.header.get_data_offset() - file.tell()))
        for stack in stacks:
            file.writelines(image.data[0].astype(array.dtype, copy=False).tobytes() for image in stack)


def make_sidecars(images: Sequence[AnyImage], scan: ScanIdentity) -> dict[str, str]:
    """Return the BIDS sidecars of the `images` of `scan`, by suffix."""
    stacks = group_into_stacks(images)
    return bids.make_sidecars(stacks, _compute_affine(stacks), scan)


def check_layout(images: Sequence[AnyImage]) -> None:
    """Raise `OutputError` unless `images` form one array on a regular grid."""
    _compute_affine(group_into_stacks(images))


def _compute_affine(image_stacks: Sequence[Sequence[AnyImage]]) -> np.ndarray:
    """Return the (4, 4) transform from voxel indices (x, y, z) to RAS coordinates in mm."""
    stacks = [compute_planes(stack) for stack in image_stacks]
    first, last, plane_count = stacks[0][0], stacks[0][-1], len(stacks[0])
    step = (last.first_voxel - first.first_voxel) / (plane_count - 1) if plane_count > 1 else first.steps[2]
    is_regular = all(
        np.allclose(plane.first_voxel, first.first_voxel + index * step, atol=_TOLERANCE_MM)
        and np.allclose(plane.steps, first.steps, atol=1e-3)
        for stack in stacks
        for index, plane in enumerate(stack)
    )
    if not (is_regular and abs(step @ first.steps[2]) > 0):
        raise OutputError("the slices are not parallel and evenly spaced, which NIfTI needs; write DICOM or .h5")
    affine = np.eye(4)
    affine[:3] = np.transpose([*first.steps[:2], step, first.first_voxel])
    return LPS_TO_RAS @ affine


def is_zsdugp_output(path: Path) -> bool:
    """Return whether the `descrip` field of `path` names zsdugp."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with suppress(OSError, EOFError, zlib.error), open_file(path, "rb") as file:
        return bytes(file.read(_DESCRIP_BYTES.stop))[_DESCRIP_BYTES].startswith(b"zsdugp ")
    return False
