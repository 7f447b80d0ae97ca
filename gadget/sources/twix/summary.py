"""What the MDHs of a twix measurement state about its image lines. It is more reliable than the protocol."""

from dataclasses import dataclass, field

import ismrmrd
import numpy as np

from gadget.mrd.readouts import NON_IMAGING_FLAGS, make_flag_mask
from gadget.sources.twix.container import Measurement, has_flag
from gadget.sources.twix.readouts import COUNTER_NAMES, convert_flags

_EXCLUDED_FLAGS = NON_IMAGING_FLAGS | make_flag_mask(
    ismrmrd.ACQ_IS_NOISE_MEASUREMENT, ismrmrd.ACQ_IS_PARALLEL_CALIBRATION
)


@dataclass
class LineSummary:
    limits: dict[str, tuple[int, int]] = field(default_factory=dict)  # by ISMRMRD counter; empty without image lines
    centre: tuple[int, int] = (0, 0)  # the counters (z, y)
    coil_count: int = 0
    polarities: set[bool] = field(default_factory=set)  # whether lines of the first echo are reflected


def summarise_lines(measurement: Measurement) -> LineSummary:
    """Read every MDH of `measurement`, and so raise `InputError` for a damaged one before any image is computed."""
    summary = LineSummary()
    for mdhs, _ in measurement.iterate_batches():
        lines = mdhs[convert_flags(mdhs) & np.uint64(_EXCLUDED_FLAGS) == 0]
        if not len(lines):
            continue
        if not summary.limits:
            summary.coil_count = int(lines[0]["UsedChannels"])
        summary.centre = int(lines[-1]["CenterPar"]), int(lines[-1]["CenterLin"])
        for name, mdh_name in COUNTER_NAMES.items():
            values = np.append(lines["Counter"][mdh_name], summary.limits.get(name, ()))
            summary.limits[name] = int(values.min()), int(values.max())
        summary.polarities.update(has_flag(lines, "REFLECT")[lines["Counter"]["Eco"] == 0].tolist())
    return summary
