"""One scan over one connection, from a scanner, a client or a Gadgetron chain."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from ismrmrd import Acquisition, Image

from gadget.assembly.sorting import AdjustmentOnlyError
from gadget.config import HostSettings
from gadget.hosts.connection import DRAIN_TIMEOUT_S, MAX_UNSENT_BYTES, MrdConnection
from gadget.hosts.requests import apply_request, is_from_gadgetron, parse_parameters
from gadget.hosts.scan_report import ScanReport
from gadget.logs import forward_warnings
from gadget.mrd.decoding import MISSING_HEADER_ERROR, filter_acquisitions
from gadget.mrd.protocol import Message, MessageId, get_message_id, make_log_message
from gadget.pipeline.workers import Worker
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.partitions import VolumeSplitter
from gadget.sources.acquisition_queue import AcquisitionQueue
from zsdugp.backend.context import Progress, SolveContext
from zsdugp.errors import InputError, ZsdugpError, describe_error

if TYPE_CHECKING:
    from gadget.sources.b0_maps import B0Map
    from zsdugp import Prior

logger = logging.getLogger(__name__)

# Progress messages keep a client from timing out during a long solve.
_PROGRESS_INTERVAL_S = 10
_STALL_TIMEOUT_S = 2
_POLL_INTERVAL_S = 0.1
# A connection that has sent no data needs a slot only above this size.
_MAX_BYTES_WITHOUT_SLOT = 2**20

_CURRENT_SESSION: ContextVar["Session"] = ContextVar("session")

Messages = Iterator[Acquisition | Message]


@dataclass
class _Preamble:
    """The messages that precede the data."""

    config: Message = field(default=Message(MessageId.CONFIG_NAME))
    header_xml: bytes | None = None
    parameters: list[tuple[str, Any]] = field(default_factory=list)
    data: list[Acquisition | Message] = field(default_factory=list)  # read ahead to find the end of the preamble


class Session:
    """Reads one scan from `connection`, and sends its images back.

    Args:
        connection: to the peer. The session closes it.
        settings: the defaults, which the peer may override.
        name: identifies the scan in the log.
        worker: runs the solves. By default they run in the session's thread.
        prior: saved network weights to start from.
    """

    def __init__(
        self,
        connection: MrdConnection,
        settings: HostSettings,
        name: str,
        worker: Worker | None = None,
        prior: "Prior | None" = None,
    ) -> None:
        self.connection, self.settings, self.name, self.prior = connection, settings, name, prior
        self.worker = worker or Worker()
        self.is_gadgetron, self.max_image_bytes = False, math.inf
        self.b0_map: B0Map | None = None
        self._slot, self._splitter = ExitStack(), VolumeSplitter()
        self._queue: AcquisitionQueue | None = None
        self._received_ids: set[MessageId] = set()
        self._stop_reason: str | None = None
        self._cancellation = threading.Event()
        self._last_report_time = time.monotonic()
        self.report, self.has_header = ScanReport(), False

    def run(self, preamble: Iterable[Message] = ()) -> None:
        """Serve the scan, and send any error as text before the close. `preamble` holds messages already read."""
        messages = chain(preamble, self.connection.messages)
        with ExitStack() as self._slot:
            try:
                with ExitStack() as stack:
                    self._serve_scan(messages, stack)
            except Exception as error:
                acquisitions = (item for item in messages if not isinstance(item, Message))
                self._queue = self._queue or AcquisitionQueue(acquisitions)
                self.report.error = self._stop_reason or describe_error(error)
                if self.connection.reader.byte_count or self.is_gadgetron:  # ignore port probes
                    self.log_report(None if isinstance(error, ZsdugpError | MemoryError) else error)
            else:
                if self.has_header:
                    self.log_report(None)
            self._flush_output()  # unread images occupy memory, so they keep the scan's slot
        if self.report.error is not None and self._queue is not None:
            self._send_error(f"zsdugp: {self.report.error}", self._queue)
        self.connection.finish_sending()
        if self._queue is not None:
            self._queue.drain(DRAIN_TIMEOUT_S)
        self.connection.close()

    def stop(self, reason: str) -> None:
        """Cancel the scan, with `reason` as its error message. Thread-safe."""
        self._stop_reason = reason
        self._cancellation.set()
        self.connection.stop_reading()

    def handle_header(self) -> None:
        """Called when the header has arrived."""

    def log_report(self, unexpected_error: Exception | None) -> None:
        """Log the final `report` as one line, followed by the traceback of `unexpected_error`."""
        level = logging.INFO if self.report.error is None else logging.ERROR
        logger.log(level, "%s: %s", self.name, self.report.format_line(), exc_info=unexpected_error)

    def observe_images(self, header_xml: bytes, images: Iterator[Image]) -> Iterator[Image]:
        """Yield the final `images` of the scan with `header_xml`. A subclass can copy them."""
        return images

    def acquire_slot(self, stack: ExitStack) -> None:
        """Called when data arrive, possibly again. It may reject the scan, or push a release callback on `stack`."""

    def _flush_output(self) -> None:
        """Wait until all is sent or the connection breaks. The peer may have to finish sending before it reads."""
        while not self.connection.wait_until_sent(0, _POLL_INTERVAL_S):
            if self._queue is None or self._queue.drain(0):
                self.connection.discard_input(0 if self.connection.has_read_close else _POLL_INTERVAL_S)

    def _read_preamble(self, messages: Messages) -> _Preamble:
        preamble = _Preamble()
        for message in messages:
            message_id = get_message_id(message)
            if self.connection.reader.byte_count > _MAX_BYTES_WITHOUT_SLOT:
                self.acquire_slot(self._slot)
            if message_id == MessageId.TEXT:
                preamble.parameters += parse_parameters(message)
            elif message_id == MessageId.HEADER and preamble.header_xml is None:
                preamble.header_xml, self.has_header = message.body, True
                self.handle_header()
            elif message_id in (MessageId.CONFIG_NAME, MessageId.CONFIG_TEXT) and preamble.header_xml is None:
                preamble.config = message
                self.is_gadgetron |= is_from_gadgetron(message)
            else:
                preamble.data.append(message)
                if (
                    self.is_gadgetron or message_id != MessageId.WAVEFORM
                ):  # a scanner's parameters may follow a waveform
                    break
        return preamble

    def _serve_scan(self, messages: Messages, stack: ExitStack) -> None:
        preamble = self._read_preamble(messages)
        if preamble.header_xml is None:
            if preamble.data:
                raise InputError(MISSING_HEADER_ERROR)
            return  # scanners open connections that they never use
        self.report.start_time = time.monotonic()
        self.report.add_protocol(preamble.header_xml)
        self.acquire_slot(self._slot)

        stack.callback(_CURRENT_SESSION.reset, _CURRENT_SESSION.set(self))
        stack.enter_context(forward_warnings(self._filter_warning, partial(self.send_text, "WARNING")))
        defaults = self.settings
        if not self.is_gadgetron:
            # A scanner shows floats in the input's units as black, and may stack a 3D image against its slice_dir.
            scanner_defaults = {"pixels": "integer", "split_volumes": True}
            defaults = defaults.replace(**(scanner_defaults | defaults.model_dump(exclude_unset=True)))
        settings = apply_request(defaults, preamble.config, preamble.parameters)
        acquisitions = filter_acquisitions(self._forward_messages(chain(preamble.data, messages)))
        self._queue = AcquisitionQueue(preprocess_acquisitions(preamble.header_xml, acquisitions, settings))
        self._reconstruct_scan(preamble.header_xml, self._queue, settings)

    def _filter_warning(self, text: str) -> str | None:
        return text if _CURRENT_SESSION.get(None) is self else None

    def _forward_messages(self, messages: Messages) -> Messages:
        for message in messages:
            self._received_ids.add(message_id := get_message_id(message))
            if self.is_gadgetron and message_id in (MessageId.WAVEFORM, MessageId.IMAGE):
                self.connection.send(message)
            if message_id == MessageId.TEXT and b'"parameters"' in message.body:
                raise InputError("the parameters arrived after the data; send them directly after the header")
            yield message
        self.report.input_end_time = time.monotonic()

    def _reconstruct_scan(self, header_xml: bytes, queue: AcquisitionQueue, settings: HostSettings) -> None:
        from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
        from gadget.pipeline import ScanRequest, reconstruct_scan  # torch loads while the data arrive

        # Gadgetron's gadgets accept no signed integers, and the scanners' reference server sends only those.
        integer_dtype = np.uint16 if self.is_gadgetron else np.int16
        dtype: Any = {"float": np.float32, "complex": np.complex64, "integer": integer_dtype}[settings.pixels]

        def send_image(image: Image) -> None:
            self.report.first_image_time = self.report.first_image_time or time.monotonic()
            for item in self._splitter.split(image) if settings.split_volumes else [image]:
                self.connection.send(item)
            if not self.connection.wait_until_sent(MAX_UNSENT_BYTES, _STALL_TIMEOUT_S):
                with queue.suspend_bound():
                    self.connection.wait_until_sent(MAX_UNSENT_BYTES)

        request: ScanRequest = ScanRequest.from_xml(
            header_xml,
            settings,
            dtype=dtype,
            auxiliary_inputs=AuxiliaryInputs(prior=self.prior, b0_map=self.b0_map),
            worker=self.worker,
            max_image_bytes=self.max_image_bytes,
            context=SolveContext(
                Progress(self._report_progress), cancellation=self._cancellation, preempt=self._cancel_if_disconnected
            ),
            send_preview=send_image if settings.preview else None,
            check_frames=lambda frames, scan_settings: self.report.add_frames(request.header, frames, scan_settings),
        )
        self.report.add_request(request)
        try:
            for image in self.observe_images(header_xml, reconstruct_scan(request, queue)):
                send_image(image)
                self.report.image_count += 1
        except CancelledError:
            raise ZsdugpError("the client disconnected") from None
        except AdjustmentOnlyError:
            # NoiseAdjustGadget consumes every readout of a noise measurement.
            if MessageId.ACQUISITION not in self._received_ids and (
                MessageId.IMAGE in self._received_ids or not self.is_gadgetron
            ):
                raise InputError("the scan holds no acquisitions; send raw data") from None
            if MessageId.ACQUISITION not in self._received_ids:
                logger.warning("%s: no data arrived; unless it was a noise measurement, check the chain", self.name)

    def _cancel_if_disconnected(self) -> None:
        if self.connection.is_broken:
            self._cancellation.set()

    def _report_progress(self, fraction: float) -> None:
        if time.monotonic() > self._last_report_time + _PROGRESS_INTERVAL_S:
            self._last_report_time = time.monotonic()
            self.send_text("INFO", f"fitting, {fraction:.0%} done")

    def send_text(self, level: str, text: str) -> None:
        """Send `text` as a log message of `level`, such as INFO or ERROR."""
        if not self.is_gadgetron:  # Gadgetron aborts a gadget that sends text
            self.connection.send(make_log_message(level, text))

    def _send_error(self, text: str, queue: AcquisitionQueue) -> None:
        if not self.is_gadgetron:
            self.send_text("ERROR", text)
            return
        # After an error Gadgetron resets a client that is still sending, which then loses the text.
        byte_count = None
        while byte_count != self.connection.reader.byte_count:
            byte_count = self.connection.reader.byte_count
            if queue.drain(_STALL_TIMEOUT_S) and not self.connection.has_read_close:
                self.connection.discard_input(_STALL_TIMEOUT_S)
                break
        self.connection.send(Message(MessageId.ERROR, text.encode(errors="replace")))
        queue.drain(DRAIN_TIMEOUT_S)  # Gadgetron responds with a close, and expects the gadget's afterwards
