"""A simulated scan with strong receive shading, and its body-coil prescan in another orientation and FOV."""

from collections.abc import Callable
from dataclasses import dataclass

import ismrmrd
import numpy as np

from gadget.mrd.builders import make_header, make_readout

_FOV_MM, _SLICE_SPACING_MM, _PRESCAN_FOV_MM = 240.0, 12.0, 400.0
# Four loops at unequal distances from the isocentre, so that a mirrored or transposed field is wrong.
_COIL_POSITIONS_MM = np.array([[120, 70, 30], [-60, 140, -20], [-190, -60, 0], [70, -200, 40]])
_COIL_RADIUS_MM = 70
# The directions (slice, phase, read). The scan is axial, and the prescan sagittal.
_SCAN_AXES, _PRESCAN_AXES = np.eye(3)[::-1], np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, -1]])


def make_ellipsoid(positions_mm: np.ndarray) -> np.ndarray:
    """Return a uniform phantom (...) at `positions_mm` (..., 3)."""
    return 1.0 * (np.linalg.norm((positions_mm - [10, 5, 0]) / [85, 100, 90], axis=-1) < 1)


@dataclass(frozen=True)
class ShadedScan:
    """Axial slices of `size` pixels a side. `anatomy` maps positions (..., 3) in mm to the image (...)."""

    size: int = 48
    slice_count: int = 1
    anatomy: Callable[[np.ndarray], np.ndarray] = make_ellipsoid
    noise_std: float = 0.002  # the root sum of squares of the coils is about 0.2 at the isocentre
    prescan_size: int = 16
    is_mirrored: bool = False  # as Siemens stores k-space

    @property
    def positions_mm(self) -> np.ndarray:
        """(slice, y, x, 3)"""
        steps_mm = np.array([_SLICE_SPACING_MM, _FOV_MM / self.size, _FOV_MM / self.size])
        return _make_positions((self.slice_count, self.size, self.size), steps_mm[:, None] * _SCAN_AXES)

    @property
    def field(self) -> np.ndarray:
        """The root sum of squares (slice, y, x) of the array's sensitivities."""
        return np.linalg.norm(_compute_sensitivities(self.positions_mm), axis=0)

    def make_headers(self) -> tuple[bytes, bytes]:
        """Return the headers of the scan and of the prescan."""
        vendor = b"<systemVendor>SIEMENS</systemVendor>" * self.is_mirrored + b"<relativeRec"
        scan = make_header((1, self.size, self.size), (5, _FOV_MM, _FOV_MM)).replace(b"<relativeRec", vendor)
        prescan = make_header([self.prescan_size] * 3, [_PRESCAN_FOV_MM] * 3)
        return scan, prescan.replace(
            b"</patientPosition>", b"</patientPosition><protocolName>AdjCoilSens</protocolName>"
        )

    def make_readouts(self) -> list[ismrmrd.Acquisition]:
        """Return the lines of the scan."""
        positions_mm, readouts = self.positions_mm, []
        images = self.anatomy(positions_mm) * _compute_sensitivities(positions_mm)
        for index in range(self.slice_count):
            position = tuple(positions_mm[index, self.size // 2, self.size // 2])
            readouts += self._encode(images[:, index, None], _SCAN_AXES, position, slice=index)
        return readouts

    def make_prescan(self) -> list[ismrmrd.Acquisition]:
        """Return the unflagged lines of the array, as set 0, and of a two-channel body coil, as set 1."""
        size = 2 * self.prescan_size
        positions_mm = _make_positions([size] * 3, _PRESCAN_FOV_MM / size * _PRESCAN_AXES)
        receivers = _compute_sensitivities(positions_mm), np.array([0.1, 0.1j]).reshape(2, 1, 1, 1)
        images = [make_ellipsoid(positions_mm) * receiver for receiver in receivers]
        return [line for index in (0, 1) for line in self._encode(images[index], _PRESCAN_AXES, (0, 0, 0), set=index)]

    def _encode(
        self, images: np.ndarray, axes: np.ndarray, position: tuple[float, ...], **counters: int
    ) -> list[ismrmrd.Acquisition]:
        """Return the lines of `images` (coil, z, y, x). A volume keeps the central half of its k-space."""
        images = np.fft.ifftshift(images.conj() if self.is_mirrored else images, (1, 2, 3))
        kspace = np.fft.fftshift(np.fft.fftn(images, axes=(1, 2, 3), norm="ortho"), (1, 2, 3))
        if (size := kspace.shape[1]) > 1:
            kspace = kspace[(slice(None), *[slice(size // 4, 3 * size // 4)] * 3)]
        noise = np.random.default_rng(sum(counters.values())).normal(size=(*kspace.shape, 2)) @ [1, 1j]
        kspace = (kspace.conj() if self.is_mirrored else kspace) + self.noise_std / 2**0.5 * noise
        directions = dict(zip(("slice_dir", "phase_dir", "read_dir"), map(tuple, axes), strict=True))
        return [
            make_readout(
                kspace[:, z, y],
                position=position,
                idx=ismrmrd.EncodingCounters(kspace_encode_step_1=y, kspace_encode_step_2=z, **counters),
                **directions,
            )
            for z, y in np.ndindex(kspace.shape[1:3])
        ]


def _make_positions(shape: tuple[int, ...] | list[int], steps_mm: np.ndarray) -> np.ndarray:
    return (np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2) @ steps_mm


def _compute_sensitivities(positions_mm: np.ndarray) -> np.ndarray:
    """Return (coil, ...) at `positions_mm` (..., 3): the on-axis decay of a loop, with a rotating phase."""
    offsets = np.stack([positions_mm - position for position in _COIL_POSITIONS_MM]) / _COIL_RADIUS_MM
    return (1 + (offsets**2).sum(-1)) ** -1.5 * np.exp(1j * np.arctan2(offsets[..., 1], offsets[..., 0]))
