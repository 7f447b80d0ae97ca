"""Low-latency SENSE previews, sent while the scan runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import ismrmrd

from gadget.assembly.frames import Frame, FrameKey
from gadget.mrd.readouts import get_line_counters
from gadget.pipeline.batching import group_into_batches
from gadget.pipeline.request import ScanRequest
from gadget.pipeline.solving import solve_frames
from gadget.sinks.series import PreviewSeries
from zsdugp.backend.device import select_device
from zsdugp.execution import LocalExecutor

# Per coil: 256 x 256 for a slice, or 40 x 40 x 40 for a volume. It bounds the latency of a preview.
_MAX_SAMPLE_COUNT = 256**2


class PreviewSender:
    """Solves previews locally with the settings of `request`, and passes each to `send`."""

    def __init__(self, request: ScanRequest, send: Callable[[ismrmrd.Image], None]) -> None:
        self._request = replace(
            request,
            settings=request.settings.replace(method="sense", preset="fast", time_budget=0, qalas="off"),
            executor=LocalExecutor(select_device(request.settings.device)),
            auxiliary_inputs=replace(request.auxiliary_inputs, prior=None),
        )
        self._send, self._series = send, PreviewSeries(request.dtype, request.header.bits_stored)
        self._sent: dict[FrameKey, set[tuple[int, int]]] = defaultdict(set)

    def send_frames(self, frames: Iterable[Frame]) -> None:
        """Send each image of `frames` that has not been sent, or has gained lines since."""
        changed = [frame for frame in frames if set(map(_get_state, frame.contrasts)) - self._sent[frame.key]]
        for batch in group_into_batches(changed, self._request):
            solve_batch = partial(solve_frames, batch, self._request, max_sample_count=_MAX_SAMPLE_COUNT)
            for image in self._request.worker.run(solve_batch):
                if (state := _get_state(image.readouts)) not in self._sent[image.frame.key]:
                    self._sent[image.frame.key].add(state)
                    self._send(self._series.make_image(image, self._request.settings))

    def release_frame(self, frame: Frame) -> None:
        """Drop the state of the released `frame`."""
        for key in frame.slice_keys:
            self._sent.pop(key, None)


def _get_state(readouts: list[ismrmrd.Acquisition]) -> tuple[int, int]:
    """Return the contrast counter and the line count."""
    return readouts[0].idx.contrast, len(set(map(get_line_counters, readouts)))
