"""A queue of acquisitions that a thread fills, so that reading continues during a reconstruction."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context

from ismrmrd import Acquisition

_MAX_QUEUED_BYTES = 2**23
# The header and the Python objects of one acquisition.
_OVERHEAD_BYTES = 1024


def count_bytes(acquisition: Acquisition) -> int:
    """Return the approximate memory use of `acquisition`."""
    return acquisition.data.nbytes + _OVERHEAD_BYTES


class AcquisitionQueue:
    """From the second repetition on, the reading thread blocks while the queue is full.

    Before that, the consumer retains every acquisition anyway, so a bound would only delay the sender.
    `queue.Queue` cannot express this bound, which is in bytes and is switched on and off.
    """

    def __init__(self, acquisitions: Iterable[Acquisition]) -> None:
        self.has_ended = False  # True once the last acquisition has been taken
        self._queued: list[Acquisition] = []
        self._queued_bytes = 0
        self._condition = threading.Condition()
        self._error: Exception | None = None
        self._is_input_finished, self._is_discarding, self._is_bounded = False, False, True
        if isinstance(acquisitions, Sequence):
            self._queued, self._is_input_finished = list(acquisitions), True
        else:
            # The context routes the warnings of acquisition stages to the scan's client.
            threading.Thread(
                target=copy_context().run, args=(self._read_acquisitions, acquisitions), daemon=True
            ).start()

    def take(self, wait: bool) -> list[Acquisition]:
        """Remove and return the queued acquisitions. With `wait`, block until there is one or the input ends.

        A read error is raised after all acquisitions that preceded it have been taken.
        """
        with self._condition:
            self._condition.wait_for(lambda: self._queued or self._is_input_finished or not wait)
            if self._error is not None and not self._queued:
                raise self._error
            taken, self._queued, self._queued_bytes = self._queued, [], 0
            self.has_ended = self._is_input_finished and self._error is None
            self._condition.notify_all()
            return taken

    def drain(self, timeout_s: float) -> bool:
        """Discard all further acquisitions, and return whether the input ended within `timeout_s`."""
        with self._condition:
            self._is_discarding, self._queued, self._queued_bytes, self._error = True, [], 0, None
            self._condition.notify_all()
            return self._condition.wait_for(lambda: self._is_input_finished, timeout_s)

    @contextmanager
    def suspend_bound(self) -> Iterator[None]:
        """Keep reading while the consumer is blocked by a peer that sends its whole scan before it reads."""
        with self._condition:
            self._is_bounded = False
            self._condition.notify_all()
        try:
            yield
        finally:
            self._is_bounded = True

    def _read_acquisitions(self, acquisitions: Iterable[Acquisition]) -> None:
        first_repetition, is_series, read_error = None, False, None
        try:
            for acquisition in acquisitions:
                if not is_series:
                    repetition = acquisition.idx.repetition
                    first_repetition = repetition if first_repetition is None else first_repetition
                    is_series = repetition != first_repetition
                with self._condition:
                    while is_series and self._is_bounded and self._queued_bytes > _MAX_QUEUED_BYTES:
                        self._condition.wait()
                    if not self._is_discarding:
                        self._queued.append(acquisition)
                        self._queued_bytes += count_bytes(acquisition)
                        self._condition.notify_all()
        except Exception as error:
            read_error = error
        with self._condition:
            self._is_input_finished, self._error = True, read_error
            self._condition.notify_all()
