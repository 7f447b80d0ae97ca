"""The BIDS sidecar files of an EPI or diffusion NIfTI file: `.json`, `.bval` and `.bvec`."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

import zsdugp
from gadget.mrd.header import Header, parse_header
from gadget.sinks.acquisition_attributes import EFFECTIVE_ECHO_SPACING, PHASE_ENCODING_SIGN, get_weighting
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.spool import AnyImage, get_shape

logger = logging.getLogger(__name__)

# ISMRMRD defines no unit for time stamps. That one is taken in which the volumes are one TR apart.
_COMMON_TICKS_S = (2.5e-3, 1e-3, 1e-6)

Stacks = Sequence[Sequence[AnyImage]]  # (volume, slice), in the order of the file


def make_sidecars(stacks: Stacks, affine: np.ndarray, scan: ScanIdentity) -> dict[str, str]:
    """Return the text of each sidecar by suffix, if `scan` is EPI or diffusion. `affine` is that of `stacks`."""
    header, weightings = parse_header(scan.header.body), [get_weighting(stack[0]) for stack in stacks]
    if not (any(weightings) or any(space.epi for space in header.spaces)):
        return {}
    sidecars = {}
    if len(known := list(filter(None, weightings))) == len(stacks):
        b_values, directions = zip(*known, strict=True)
        sidecars[".bval"] = _format_rows(np.array([b_values]))
        sidecars[".bvec"] = _format_rows(_convert_to_voxel_axes(np.transpose(directions), affine))
    elif known:
        logger.warning("only %d of %d volumes have a b-matrix, so no .bval is written", len(known), len(stacks))
    fields = {name: value for name, value in _describe_acquisition(stacks, header).items() if value}
    fields |= {"ConversionSoftware": "zsdugp", "ConversionSoftwareVersion": zsdugp.__version__}
    return sidecars | {".json": json.dumps(fields | {"ScanFingerprint": scan.fingerprint}, indent=2) + "\n"}


def _convert_to_voxel_axes(directions: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return the LPS `directions` (3, volume) in FSL's convention, which reverses x if the determinant is positive."""
    left, _, right = np.linalg.svd(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))  # it removes any shear
    vectors = (left @ right).T @ np.diag([-1, -1, 1]) @ directions
    vectors[0] *= -np.sign(np.linalg.det(affine))
    return vectors


def _format_rows(rows: np.ndarray) -> str:
    return "".join(" ".join(f"{value:g}" for value in row) + "\n" for row in rows.round(6) + 0.0)  # 0.0 clears -0


def _describe_acquisition(stacks: Stacks, header: Header) -> dict[str, Any]:
    """Times are in s. A value is None or 0 where the scan does not give it."""
    metas = [stack[0].meta for stack in stacks]
    signs, spacings_ms = (
        {meta.get(name, 0) for meta in metas} for name in (PHASE_ENCODING_SIGN, EFFECTIVE_ECHO_SPACING)
    )
    if len(signs) > 1:
        logger.warning("the volumes differ in phase-encoding direction, so the .json file states none")
    spacing_s = float(spacings_ms.pop()) / 1000 if len(spacings_ms) == 1 else 0
    echo_times_s = [_round_time(float(meta.get("EchoTime", 0)) / 1000) for meta in metas]
    repetition_time_s = get_repetition_time_s(header)
    return {
        "Manufacturer": header.root.findtext("acquisitionSystemInformation/systemVendor"),
        "MagneticFieldStrength": header.field_strength_t,
        "EchoTime": all(echo_times_s) and (echo_times_s if len(set(echo_times_s)) > 1 else echo_times_s[0]),
        "RepetitionTime": repetition_time_s,
        "FlipAngle": header.sequence.get_value("flipAngle_deg", 0, 1),
        "PhaseEncodingDirection": {"1": "j", "-1": "j-"}.get(signs.pop()) if len(signs) == 1 else None,
        "EffectiveEchoSpacing": _round_time(spacing_s),
        "TotalReadoutTime": _round_time(spacing_s * (get_shape(stacks[0][0])[2] - 1)),
        "SliceTiming": _compute_slice_timing(stacks, header.conventions.tick_ms / 1000, repetition_time_s),
    }


def get_repetition_time_s(header: Header) -> float:
    """Return the first TR of `header`, or 0 if it has none."""
    return _round_time((header.sequence.get_value("TR", 0, 1) or 0) / 1000)


def _compute_slice_timing(stacks: Stacks, tick_s: float, repetition_time_s: float) -> list[float] | None:
    """Return the time of each slice after the first one of its volume, if the time stamps give it."""
    if get_shape(stacks[0][0])[1] > 1:
        return None
    ticks = np.array([[image.acquisition_time_stamp for image in stack] for stack in stacks], float)
    if not tick_s and len(intervals := np.diff(ticks.min(1))):
        matches = (unit for unit in _COMMON_TICKS_S if np.allclose(unit * intervals, repetition_time_s, rtol=0.01))
        tick_s = next(matches, 0)
    times_s = tick_s * np.median(ticks - ticks.min(1, keepdims=True), axis=0)
    return list(map(_round_time, times_s)) if tick_s and ticks.any() and times_s.max() < repetition_time_s else None


def _round_time(time_s: float) -> float:
    return round(float(time_s), 9)
