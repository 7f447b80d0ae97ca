"""Saved network weights, which warm-start the fit to other scans."""

from __future__ import annotations

import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from zsdugp.config.presets import SCHEDULES
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError
from zsdugp.networks.weights import get_initial_weights

FORMAT_VERSION = 3
_VERSION_2_WEIGHT_COUNT = 2_348_160
_MAX_BYTES = 2**27  # of the uncompressed archive
# Fitted weights stay under 10. Far larger ones would overflow.
_MAX_WEIGHT = 100


@dataclass(frozen=True, eq=False)
class Prior:
    """The weights of a fitted network. They include no samples or metadata of the scan."""

    weights: Tensor = field(repr=False)  # (weight,), on the CPU: float16, or float32 in version 1
    n_contrasts: int = 1  # of the scan that it was fitted to; the weights apply to any contrast count
    is_fitted_to_scan: bool = False  # apply the weights without fitting them again; never saved
    version: int = FORMAT_VERSION  # earlier versions hold other architectures, which cannot initialise this one

    @classmethod
    def from_initial_weights(cls) -> Prior:
        """Return the pretrained weights that are shipped with the package."""
        return cls(get_initial_weights())

    def save(self, file: str | Path | BinaryIO) -> None:
        """Write a NumPy `.npz` archive of numeric arrays to `file`, a path with any suffix or a binary file object."""
        if isinstance(file, str | Path):
            with Path(file).open("wb") as opened:
                return self.save(opened)
        np.savez(file, zsdugp_prior_version=self.version, n_contrasts=self.n_contrasts, weights=self.weights.numpy())

    @classmethod
    def load(cls, path: str | Path) -> Prior:
        """Read the file at `path` that `save` wrote. Nothing is unpickled, so no code from the file runs.

        Raises:
            InputError: the file is missing, damaged, not a prior, or from a later release.
        """
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > _MAX_BYTES:
                    raise ValueError
                if (version := int(arrays["zsdugp_prior_version"])) in range(1, FORMAT_VERSION + 1):
                    dtype = np.float32 if version == 1 else np.float16
                    weights = torch.from_numpy(arrays["weights"].astype(dtype, casting="same_kind"))
                    contrast_count = int(arrays["n_contrasts"])
                    weight_counts = {1: 9 * 32 * (16 * contrast_count + 64), 2: _VERSION_2_WEIGHT_COUNT}
                    weight_count = weight_counts.get(version, len(get_initial_weights()))
                    if weights.shape != (weight_count,) or not (weights.abs() < _MAX_WEIGHT).all():
                        raise ValueError
                    return cls(weights, contrast_count, version=version)
        except OSError as error:
            raise InputError(f"cannot read the prior {path}: {error.strerror}") from None
        except Exception:  # NumPy and zipfile raise many exception types for a damaged file
            raise InputError(f"{path} is damaged, or is not a prior; make one with --save-prior") from None
        raise InputError(
            f"the prior {path} has format {version}, and this zsdugp reads 1 to {FORMAT_VERSION}; upgrade zsdugp"
        )

    def check_method(self, settings: Settings) -> None:
        """Raise `InputError` unless `settings.method` uses network weights."""
        if not settings.method_record.uses_prior:
            raise InputError(
                f"a prior is for the method zsdugp, not {settings.method}; omit the prior or change the method"
            )


def get_fit_step_count(settings: Settings, kspace_shape: torch.Size) -> int:
    """Return the step count of the zero-shot fit to k-space of `kspace_shape` (slice, contrast, coil, z, y, x)."""
    schedule, is_single_image = SCHEDULES[settings.preset], kspace_shape[1:4].numel() == 1
    return 0 if is_single_image and not schedule.fits_single_images else schedule.fit_step_count


def needs_fit(settings: Settings, prior: Prior | None, kspace_shape: torch.Size) -> bool:
    """Return whether the network must still be fitted to k-space of `kspace_shape`, or `prior` validated on it."""
    if not settings.method_record.uses_prior or settings.qalas_protocol:
        return False
    return get_fit_step_count(settings, kspace_shape) > 0 if prior is None else not prior.is_fitted_to_scan
