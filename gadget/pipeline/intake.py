"""The input side of a running scan: sorting of readouts, segmentation and previews."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from ismrmrd import Acquisition

from gadget.assembly.completion import CompletionPredictor
from gadget.assembly.frames import Frame, FrameKey
from gadget.assembly.segmentation import Segmenter
from gadget.mrd.header import Header
from gadget.pipeline.memory import MemoryBudget
from gadget.pipeline.previews import PreviewSender
from gadget.sources.acquisition_queue import AcquisitionQueue, count_bytes
from zsdugp.errors import InputError


@dataclass(frozen=True)
class Segment:
    frames: list[Frame]  # sorted by `get_sort_key`
    is_whole_scan: bool

    @property
    def byte_count(self) -> int:
        return sum(count_bytes(lines[0]) * len(lines) for frame in self.frames for lines in frame.contrasts)


class Intake:
    """An error in the input ends the intake and is stored in `error`, so that earlier segments can still be solved."""

    def __init__(
        self,
        header: Header,
        queue: AcquisitionQueue,
        segmenter: Segmenter,
        budget: MemoryBudget,
        previews: PreviewSender | None,
    ) -> None:
        self.has_ended = False
        self.error: Exception | None = None
        self.ready_frames: dict[FrameKey, Frame] = {}  # of the unfinished segment, that appear complete
        self._queue, self._segmenter, self._budget, self._previews = queue, segmenter, budget, previews
        self._completion, self._segment_count = CompletionPredictor(header), 0
        self._unsorted = deque[Acquisition]()
        self._changed_keys: dict[FrameKey, None] = {}

    def poll(self, wait: bool) -> list[Segment]:
        """Sort the readouts that have arrived, up to the end of a segment, and return the finished segments.

        With `wait`, block until at least one readout has arrived or the input has ended.
        """
        segments: list[Segment] = []
        try:
            self._sort_readouts(wait)
            while self._segmenter.segments:
                segments.append(self._take_segment())
            if not self.has_ended and not (segments and self._unsorted):
                self._update_ready_frames()
        except Exception as error:
            self.abort(error)
            with suppress(InputError):
                while self._segmenter.segments:
                    segments.append(self._take_segment())
        return segments

    def abort(self, error: Exception) -> None:
        """End the intake with `error`, and keep the repetitions that are complete."""
        if not self.has_ended:
            self._segmenter.release_after_error()
        self.has_ended, self.error = True, self.error or error

    def is_pending(self, frame: Frame) -> bool:
        """Return whether `frame` belongs to the unfinished segment and has received no further readout."""
        return not self.has_ended and self._segmenter.sorter.is_current(frame)

    def _sort_readouts(self, wait: bool) -> None:
        if not self._unsorted and not self._queue.has_ended:
            self._unsorted.extend(self._queue.take(wait))
        while self._unsorted and not self._segmenter.segments:
            readout = self._unsorted.popleft()
            if self._segmenter.add_readout(readout):
                self._changed_keys.update(dict.fromkeys(self._completion.add_readout(readout)))
        if self._queue.has_ended and not self._unsorted and not self._segmenter.segments:
            self.has_ended = True
            self._segmenter.finish_scan()

    def _take_segment(self) -> Segment:
        frames = self._segmenter.segments.popleft()
        self._budget.reserve(frames)
        self._budget.release(frames)
        self._send_previews(frames)
        for frame in frames:
            self._changed_keys.pop(frame.key, None)
            self.ready_frames.pop(frame.key, None)
            self._completion.discard_frame(frame.key)
            if self._previews is not None:
                self._previews.release_frame(frame)
        self._segment_count += 1
        is_last = self.has_ended and not self._segmenter.segments
        return Segment(frames, is_whole_scan=is_last and self._segment_count == 1)

    def _update_ready_frames(self) -> None:
        frames, self._changed_keys = list(map(self._segmenter.sorter.build_frame, self._changed_keys)), {}
        self._budget.reserve(frames)
        self.ready_frames.update((frame.key, frame) for frame in frames)
        self._send_previews(frames)

    def _send_previews(self, frames: Iterable[Frame]) -> None:
        if self._previews is not None:
            # The calibration data may not have arrived yet. A persistent error recurs in the final solve.
            with suppress(InputError):
                self._previews.send_frames(frames)
