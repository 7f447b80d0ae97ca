"""K-space with fewer than five axes, which is interpreted as the command line interprets a NumPy file."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from zsdugp.config.limits import MAX_COILS
from zsdugp.data.array_axes import detect_partition_axis, warn_unless_coils
from zsdugp.data.result import Result
from zsdugp.data.tensors import Array, to_tensor

_CONTRAST, _COIL, _Z = -5, -4, -3


@dataclass(frozen=True)
class ShortLayout:
    """Converts arguments to the full layout (contrast, coil, z, y, x), and the result back."""

    missing_axes: tuple[int, ...] = ()

    @classmethod
    def from_kspace(cls, kspace: Any) -> ShortLayout:
        """Three or four axes are a volume if the energy peaks at the central partition."""
        axis_count = len(getattr(kspace, "shape", ()))
        if axis_count not in (2, 3, 4) or 0 in kspace.shape:
            return cls()
        if axis_count == 2:
            return cls((_CONTRAST, _COIL, _Z))
        samples = to_tensor("kspace", kspace).resolve_conj().numpy()
        if detect_partition_axis(samples):
            return cls((_CONTRAST, _COIL) if axis_count == 3 else (_CONTRAST,))
        if axis_count == 3 and 3 <= len(samples) <= MAX_COILS:
            warn_unless_coils(samples)
        return cls((_CONTRAST, _Z) if axis_count == 3 else (_Z,))

    def expand_kspace(self, array: Any) -> Any:
        """Insert the missing axes into k-space, or into its repeats."""
        return self._insert_axes(array, _CONTRAST)

    def expand_coil_array(self, array: Array | None) -> Array | None:
        """Insert the missing coil and z axes into calibration data or coil maps."""
        return self._insert_axes(array, _COIL)

    def expand_mask(self, mask: Array | None) -> Array | None:
        """A mask has a coil axis only if it has as many axes as k-space."""
        if mask is None or not self.missing_axes:
            return mask
        mask = to_tensor("mask", mask)
        if mask.ndim == 5 - len(self.missing_axes):
            return self.expand_kspace(mask)[:, 0]
        return mask[..., None, :, :] if _Z in self.missing_axes and mask.ndim > 2 else mask

    def reduce_result(self, result: Result[Any]) -> Result[Any]:
        """Remove the missing axes from the image and the coil maps."""
        if not self.missing_axes:
            return result
        contrast, coil, z = (0 if axis in self.missing_axes else slice(None) for axis in (_CONTRAST, _COIL, _Z))
        z = slice(None) if result.image.shape[_Z] > 1 else z  # a multiband image has its slices along z
        maps = None if result.maps is None else result.maps[coil, z]
        return replace(result, image=result.image[contrast, z], maps=maps)

    def _insert_axes(self, array: Any, first_axis: int) -> Any:
        """An array with too few axes is returned unchanged, for the validation to report."""
        index = [None if axis in self.missing_axes else slice(None) for axis in range(first_axis, 0)]
        if None not in index or len(getattr(array, "shape", ())) < len(index) - index.count(None):
            return array
        return array[(..., *index)]
