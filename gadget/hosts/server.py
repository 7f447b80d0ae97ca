"""A long-lived MRD server, for scanners, clients and Gadgetron's connect mode."""

import gc
import logging
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import count

from ismrmrd import Image

from gadget.config import HostSettings
from gadget.hosts.connection import MrdConnection
from gadget.hosts.monitoring import Metrics, MonitoringServer
from gadget.hosts.pacs_spool import PacsSpool
from gadget.hosts.raw_archive import RawArchive, Recording, RecordingSocket
from gadget.hosts.session import Session
from gadget.mrd.encoding import encode_message
from gadget.mrd.protocol import Message, MessageId, make_log_message
from gadget.pipeline.workers import SharedWorker
from gadget.sources.b0_maps import B0Map
from zsdugp import Prior
from zsdugp.errors import ZsdugpError

logger = logging.getLogger(__name__)

# A connection takes a slot with its first data. Above this many without one, the oldest is closed.
_MAX_IDLE_CONNECTIONS = 64
_HEADER_TIMEOUT_S = 30
_SHUTDOWN_TIMEOUT_S = 2


@dataclass(frozen=True)
class ServerLimits:
    max_scan_count: int  # concurrent scans
    timeout_s: float  # of each read and write
    max_scan_bytes: float  # of one scan's raw data, and of the images held in memory together


@dataclass(frozen=True)
class ServerServices:
    """What a server does besides answering its clients."""

    metrics: Metrics = field(default_factory=Metrics)
    raw_archive: RawArchive | None = None
    pacs_spool: PacsSpool | None = None


class _ServerSession(Session):
    def __init__(self, tcp_socket: socket.socket, name: str, server: "Server") -> None:
        self._services, self._recording, limits = server.services, None, server.limits
        if self._services.raw_archive is not None:
            self._recording = Recording(self._services.raw_archive)
            tcp_socket = RecordingSocket(tcp_socket, self._recording)
        connection = MrdConnection(tcp_socket, min(_HEADER_TIMEOUT_S, limits.timeout_s), limits.max_scan_bytes)
        super().__init__(connection, server.settings, name, server.worker, server.prior)
        self.b0_map = server.b0_map
        self._server, self.max_image_bytes = server, server.limits.max_scan_bytes
        self.has_slot, self.is_evicted = False, False

    def handle_header(self) -> None:
        self.connection.socket.settimeout(self._server.limits.timeout_s)
        if self._recording is not None:
            self.report.facts["raw"] = self._recording.path.name

    def log_report(self, unexpected_error: Exception | None) -> None:
        super().log_report(unexpected_error)
        self._services.metrics.add_scan(self.report)

    def observe_images(self, header_xml: bytes, images: Iterator[Image]) -> Iterator[Image]:
        spool = self._services.pacs_spool
        return images if spool is None else spool.spool_images(header_xml, images, self.name)

    def finish_recording(self) -> None:
        """Keep the received bytes if they are a scan, and not a port probe."""
        if self._recording is None:
            return
        if not self.has_header:
            self._recording.discard()
        elif (error_text := self._recording.commit()) is not None:
            self._services.metrics.raw_failures.inc()
            logger.error("%s: the raw data were not saved: %s", self.name, error_text)

    def acquire_slot(self, stack: ExitStack) -> None:
        if self.has_slot:
            return
        if not self._server.slots.acquire(blocking=False):
            scan_count = self._server.limits.max_scan_count
            raise ZsdugpError(f"the server is busy with {scan_count} scans; try again, or raise its --max-scans")
        self.has_slot = True
        stack.callback(self._release_slot)
        stack.enter_context(self._services.metrics.active_scans.track_inprogress())

    def _release_slot(self) -> None:
        self.has_slot = False
        self._server.slots.release()


class Server:
    """Binds `host` and `port` on creation. Port 0 selects a free port, which `address` then gives.

    `settings` are the defaults of every scan, and `prior` holds saved network weights to start from.
    `b0_map` corrects the distortion of every scan.
    """

    def __init__(
        self,
        host: str,
        port: int,
        settings: HostSettings,
        limits: ServerLimits,
        prior: Prior | None = None,
        services: ServerServices | None = None,
        b0_map: B0Map | None = None,
    ) -> None:
        self.services, self.b0_map = services or ServerServices(), b0_map
        self.settings, self.limits, self.prior = settings, limits, prior
        self.slots = threading.Semaphore(limits.max_scan_count)
        self._sessions: dict[_ServerSession, None] = {}  # oldest first
        self._is_stopping = False
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, TypeError) as error:
            raise ZsdugpError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self.worker = SharedWorker()

    def serve(self, monitoring: MonitoringServer | None = None) -> None:
        """Accept connections, and answer on `monitoring`, until `stop` or a signal. Running scans then fail."""
        with self._listener, closing(self.worker), ExitStack() as stack:
            if monitoring is not None:
                stack.enter_context(monitoring.serve_in_background())
            self.worker.run(lambda _: _warm_up(self.settings))
            gc.freeze()  # keeps the garbage collection after each scan short
            logger.info("listening on %s:%d", *self.address)
            if monitoring is not None:
                monitoring.log_address()
            if self.services.pacs_spool is not None:
                stack.enter_context(self.services.pacs_spool.send_in_background())
            self._accept_connections()

    def _accept_connections(self) -> None:
        # Twice the idle limit, because evicted connections close asynchronously.
        max_connection_count = self.limits.max_scan_count + 2 * _MAX_IDLE_CONNECTIONS
        scan_numbers = count(1)
        self._listener.settimeout(0.5)  # a signal may be delivered to another thread
        with ThreadPoolExecutor(max_connection_count) as threads:
            try:
                while not self._is_stopping:
                    self.services.metrics.heartbeat_time = time.monotonic()
                    if (tcp_socket := self._accept_socket(len(self._sessions) < max_connection_count)) is not None:
                        session = _ServerSession(tcp_socket, f"scan {next(scan_numbers)}", self)
                        self._sessions[session] = None
                        self._evict_idle_sessions()
                        threads.submit(self._run_session, session)
            finally:
                self.services.metrics.heartbeat_time = None
                self._listener.close()
                self._stop_sessions()

    def stop(self) -> None:
        """Make `serve` return. Thread-safe."""
        self._is_stopping = True

    def _evict_idle_sessions(self) -> None:
        idle_sessions = [session for session in self._sessions.copy() if not (session.has_slot or session.is_evicted)]
        for session in idle_sessions[:-_MAX_IDLE_CONNECTIONS]:
            session.is_evicted = True
            session.stop("the server has too many idle connections, and this was the oldest; send the scan again")

    def _accept_socket(self, has_capacity: bool) -> socket.socket | None:
        try:
            tcp_socket, _ = self._listener.accept()
        except TimeoutError:
            return None
        except OSError as error:  # for example, no file descriptor is free
            logger.error("cannot accept a connection: %s", error.strerror)
            time.sleep(0.5)
            return None
        if has_capacity:
            return tcp_socket
        with tcp_socket, suppress(OSError):
            error_message = make_log_message("ERROR", "zsdugp: the server has too many connections; try again")
            tcp_socket.sendall(encode_message(error_message) + encode_message(Message(MessageId.CLOSE)))
        return None

    def _run_session(self, session: _ServerSession) -> None:
        try:
            session.run()
        finally:
            session.finish_recording()
            del self._sessions[session]
            gc.collect()  # a failed scan's data are in reference cycles with its exception

    def _stop_sessions(self) -> None:
        for session in self._sessions.copy():
            session.stop("the server is stopping; send the scan again after its restart")
        end_time = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        while self._sessions and time.monotonic() < end_time:
            time.sleep(0.02)
        for session in self._sessions.copy():  # their clients do not read
            with suppress(OSError):
                session.connection.socket.shutdown(socket.SHUT_RDWR)


def _warm_up(settings: HostSettings) -> None:
    """Load torch and the device's kernels now, so that the first scan is not delayed."""
    from gadget.pipeline import ScanRequest, reconstruct_scan
    from gadget.sources.simulated import simulate_acquisitions, simulate_header
    from zsdugp.simulation.patterns import Pattern
    from zsdugp.simulation.scanner import simulate_scan

    scan, pattern = simulate_scan((48, 48), 4), Pattern(2, 6 / 8)
    acquisitions = simulate_acquisitions(scan.kspace[None], scan.noise, pattern)
    fast_settings = HostSettings(device=settings.device, preset="fast")
    request = ScanRequest.from_xml(simulate_header((48, 48), pattern), fast_settings, send_preview=lambda _: None)
    list(reconstruct_scan(request, acquisitions))
