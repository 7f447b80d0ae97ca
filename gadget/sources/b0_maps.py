"""B0 maps in NumPy files, NIfTI files and MaRGE's polynomial files."""

import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gadget.mrd.header import PROTON_HZ_PER_T
from gadget.sources.numpy_files import load_arrays
from zsdugp.config.limits import check_memory
from zsdugp.errors import InputError

_MAX_POLYNOMIAL_BYTES, _MAX_DEGREE = 2**18, 20
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_FACTOR = re.compile(
    r" ?(?P<operator>\*|[-+]? ?[-+]?) ?(?P<open>\( ?)?"
    rf"(?:(?P<number>[-+]?{_NUMBER})|(?P<axis>[xyz])(?:\s*\*\*\s*(?P<power>\d\d?))?)(?(open)\s*\))"
)
_MM_PER_NIFTI_UNIT = {"meter": 1000, "micron": 1e-3}


@dataclass(frozen=True)
class B0Array:
    """Samples of the field. Without `affine`, they cover the FOV of the image, in its orientation."""

    values_hz: np.ndarray  # ([z or slice,] y, x)
    affine: np.ndarray | None = None  # (4, 4), from the index (x, y, z) to RAS coordinates in mm
    voxel_mm: np.ndarray | None = None  # (z, y, x)


@dataclass(frozen=True)
class B0Polynomial:
    """MaRGE's fit: tesla, as a function of the negated scanner coordinates in metres."""

    terms: list[tuple[float, list[int]]]  # the coefficient, and the powers of (x, y, z)

    def evaluate_hz(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return the field (...) at the scanner coordinates `positions_mm` (..., 3), by Horner's method."""
        x, y, z = np.moveaxis(positions_mm / -1000, -1, 0)
        coefficients = np.zeros([1 + max(powers[axis] for _, powers in self.terms) for axis in range(3)])
        for coefficient, powers in self.terms:
            coefficients[tuple(powers)] += coefficient
        return PROTON_HZ_PER_T * _evaluate_polynomial(coefficients, [x, y, z]) * np.ones(x.shape)


B0Map = B0Array | B0Polynomial


def _evaluate_polynomial(coefficients: np.ndarray, variables: list[np.ndarray]) -> np.ndarray:
    if not variables:
        return coefficients
    total = np.zeros(())
    for row in coefficients[::-1]:
        total = total * variables[0] + _evaluate_polynomial(row, variables[1:]) if row.any() or total.any() else total
    return total


def read_b0_map(path: Path) -> B0Map:
    """Read `path` by its suffix: .nii, .nii.gz, .txt, or otherwise NumPy. Raise `InputError` if that fails."""
    try:
        if path.name.lower().endswith((".nii", ".nii.gz")):
            return _read_nifti(path)
        with path.open("rb") as file:
            if path.suffix.lower() == ".txt":
                return parse_polynomial(file.read(_MAX_POLYNOMIAL_BYTES + 1).decode("utf-8-sig", "replace"))
            arrays = load_arrays(file, "b0_hz")
        return B0Array(arrays["b0_hz"], voxel_mm=arrays.get("voxel_mm"))
    except (OSError, InputError) as error:
        raise InputError(f"cannot read the B0 map {path}: {getattr(error, 'strerror', None) or error}") from None


def parse_polynomial(text: str) -> B0Polynomial:
    """Parse `text`, a sum of terms such as `-5.6e-06*(y**2)*(x**1)`. It is never evaluated as code."""
    if len(text) > _MAX_POLYNOMIAL_BYTES:
        raise InputError(f"it is larger than {_MAX_POLYNOMIAL_BYTES} bytes; give one of MaRGE's b0_maps/fits")
    terms: list[tuple[float, list[int]]] = []
    text, index = " ".join(text.split()), 0
    while index < len(text) or not terms:
        match = _FACTOR.match(text, index)
        operator = match["operator"].replace(" ", "") if match else ""
        if match is None or operator == ("" if terms else "*"):
            raise InputError(
                f"it is not a polynomial in x, y and z at character {index + 1}, {text[index : index + 24]!r}; give "
                "a sum of terms such as 1e-4*(y**2)*(x**1), or save the field as NIfTI"
            )
        coefficient, powers = terms.pop() if operator == "*" else ((-1.0) ** operator.count("-"), [0, 0, 0])
        if match["axis"]:
            powers["xyz".index(match["axis"])] += int(match["power"] or 1)
        if sum(powers) > _MAX_DEGREE:
            raise InputError(f"it has a term of degree {sum(powers)}, above {_MAX_DEGREE}; fit a lower order")
        terms.append((coefficient * float(match["number"] or 1), powers))
        index = match.end()
    return B0Polynomial(terms)


def _read_nifti(path: Path) -> B0Array:
    import nibabel

    sidecar = path.with_name(path.name[: path.name.lower().rindex(".nii")] + ".json")  # BIDS states the unit there
    try:
        unit = dict(json.loads(sidecar.read_bytes())).get("Units", "Hz") if sidecar.is_file() else "Hz"
        volume = nibabel.Nifti1Image.from_image(nibabel.load(path))
        check_memory(volume.shape, 8)
        values = np.asarray(volume.dataobj)
    except InputError:
        raise
    except (nibabel.filebasedimages.ImageFileError, ValueError, TypeError, EOFError, zlib.error):
        raise InputError("it or its .json sidecar is damaged; save it again") from None
    if unit != "Hz":
        raise InputError(f"its sidecar gives the unit {unit!r}; convert the map to Hz")
    if values.size != np.prod(values.shape[:3]) or not np.linalg.det(volume.affine):
        raise InputError(f"it has shape {values.shape} or a singular affine; save one volume with its geometry")
    scale = _MM_PER_NIFTI_UNIT.get(volume.header.get_xyzt_units()[0], 1)
    return B0Array(values.reshape((*values.shape, 1, 1)[:3]).T, np.diag([scale, scale, scale, 1]) @ volume.affine)
