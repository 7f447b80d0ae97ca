"""The conventions of MaRGE's MRD version 2 exporters."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gadget.mrd.header import PROTON_HZ_PER_T
from gadget.sources.marge import parse_axes
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError


@dataclass(frozen=True)
class MargeConventions:
    axes: list[int]  # `axesOrientation`
    # The exporters that give no limits list sizes along the scanner's axes, and their readers expect images so.
    scanner_axes: list[int] | None
    # The denoising exporters swap the limits of kx and kz, and list the FOV along the scanner's (z, y, x).
    has_swapped_limits: bool
    is_readout_reversed: bool
    position_mm: tuple[float, ...]
    dwell_us: float  # from the readout gradient; 0 if the header lacks that
    # Partitions from this index on are exported too, but are zero or filled by POCS.
    measured_partition_count: int

    @classmethod
    def from_header(cls, header: Any) -> MargeConventions | None:
        """Return the conventions of the `mrd.Header` `header`, or None if MaRGE did not write it."""
        user = header.user_parameters
        parameters = user.user_parameter_string + user.user_parameter_double if user else []
        values = {parameter.name: parameter.value for parameter in parameters}
        if "axesOrientation" not in values:
            return None
        axes = parse_axes(str(values["axesOrientation"]).split(","))
        try:
            position_mm = 1000 * np.array(str(values.get("dfov", "0,0,0")).split(","), float).reshape(3)
            fraction = float(values.get("parFourierFraction", 1))
            gradient_t_per_m = float(values.get("readout_gradient_intensity", 0))
        except ValueError:
            raise InputError(
                "its dfov, parFourierFraction or readout_gradient_intensity is not numeric; export the scan again"
            ) from None

        limits, matrix = header.encoding[0].encoding_limits, header.encoding[0].encoded_space.matrix_size
        readout_limit, partition_limit = limits.kspace_encoding_step_0, limits.kspace_encoding_step_2
        uses_scanner_axes = limits.kspace_encoding_step_1 is None
        # With equal sizes along kx and kz, only its vendor name identifies the exporter that does not swap them.
        vendor = getattr(header.acquisition_system_information, "system_vendor", None)
        has_swapped_limits = (
            not uses_scanner_axes
            and readout_limit is not None
            and readout_limit.maximum == matrix.z - 1
            and (matrix.x != matrix.z or vendor != "PhysioMRI")
        )
        measured_count = full_count = getattr(matrix, "xyz"[axes[2] if uses_scanner_axes else 2])
        if 0.5 < fraction < 1:
            measured_count = Settings(acquired_fraction=fraction).get_filled_lines(full_count).start
        elif partition_limit and not has_swapped_limits and full_count // 2 < partition_limit.maximum < full_count - 1:
            measured_count = partition_limit.maximum  # it states the first skipped partition as the maximum
        read_axis = axes[0] if uses_scanner_axes else 2 - axes[0] if has_swapped_limits else 0
        width_mm = getattr(header.encoding[0].encoded_space.field_of_view_mm, "xyz"[read_axis])
        bandwidth_hz = PROTON_HZ_PER_T * abs(gradient_t_per_m) * width_mm / 1000
        return cls(
            axes=axes,
            scanner_axes=axes if uses_scanner_axes else None,
            has_swapped_limits=has_swapped_limits,
            is_readout_reversed=gradient_t_per_m < 0,
            dwell_us=1e6 / bandwidth_hz if bandwidth_hz else 0,
            position_mm=tuple(
                position_mm if uses_scanner_axes or has_swapped_limits else position_mm[np.argsort(axes)]
            ),
            measured_partition_count=measured_count if measured_count < full_count else 2**16,
        )
