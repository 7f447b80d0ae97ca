"""The parameters of one scan's reconstruction."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import ismrmrd
import numpy as np
from torch import Tensor

from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
from gadget.assembly.frames import Frame
from gadget.config import ScanSettings
from gadget.mrd.header import Header
from gadget.mrd.scan_settings import parse_header_with_settings
from gadget.pipeline.workers import Worker
from zsdugp import Prior, Settings
from zsdugp.backend.context import SolveContext
from zsdugp.backend.device import select_device
from zsdugp.execution import Executor, LocalExecutor
from zsdugp.series.reference import SliceState


@dataclass(frozen=True)
class ScanRequest:
    """Everything that `reconstruct_scan` needs besides the acquisitions. Create one with `from_xml`.

    Attributes:
        header_xml: the ISMRMRD XML header.
        header: `header_xml`, parsed.
        settings: the user's settings, completed from the header.
        executor: solves the batches, locally or on a cluster.
        dtype: of the pixels. Integers are scaled per series; the other types are in the input's units.
        auxiliary_inputs: the noise scan, reference scan, coil maps, B1 map and network weights from other files.
        worker: selects the thread that does the numerical work.
        max_image_bytes: the limit on the images that are held in memory together.
        context: the progress callback and the cancellation event of the whole scan.
        send_preview: receives each preview image. With None, no previews are computed.
        keep_prior: receives the network that was fitted to the central slice, after the last image.
        check_frames: called with the frames of each segment before they are solved. It may raise to reject them.
        series_states: what the volumes of each slice pass on, by `get_series_key`. The scheduler owns it.
        phase_coils: the virtual coil of each series, by the key of its first frame. The scheduler owns it.
    """

    header_xml: bytes | str
    header: Header
    settings: ScanSettings
    executor: Executor
    dtype: type[np.number] = np.float32
    auxiliary_inputs: AuxiliaryInputs = field(default_factory=AuxiliaryInputs)
    worker: Worker = field(default_factory=Worker)
    max_image_bytes: float = math.inf
    context: SolveContext = field(default_factory=SolveContext)
    send_preview: Callable[[ismrmrd.Image], None] | None = None
    keep_prior: Callable[[Prior], None] | None = None
    check_frames: Callable[[list[Frame], ScanSettings], None] | None = None
    series_states: dict[Hashable, SliceState] = field(default_factory=dict)
    phase_coils: dict[Hashable, Tensor] = field(default_factory=dict)

    @classmethod
    def from_xml(
        cls, header_xml: bytes | str, settings: Settings, cluster: Executor | None = None, **fields: Any
    ) -> ScanRequest:
        """Parse `header_xml`, and use `cluster` or else the device of `settings`. `fields` set the other attributes."""
        header, scan_settings = parse_header_with_settings(header_xml, settings)
        executor = cluster or LocalExecutor(select_device(scan_settings.device))
        return cls(header_xml, header, scan_settings, executor, **fields)

    def with_prior(self, prior: Prior | None) -> ScanRequest:
        """Return a copy whose solves apply the weights `prior` without a fit. With None, it has no weights."""
        auxiliary_inputs = copy(self.auxiliary_inputs)  # `replace` would sort its reference again
        auxiliary_inputs.prior = prior and replace(prior, is_fitted_to_scan=True)
        return replace(self, auxiliary_inputs=auxiliary_inputs)
