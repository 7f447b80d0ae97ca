"""The HTTP endpoint of a server: `/health`, and `/metrics` for Prometheus."""

import logging
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, MetricsHandler, ProcessCollector

import zsdugp
from gadget.hosts.scan_report import ScanReport
from zsdugp.errors import ZsdugpError

logger = logging.getLogger(__name__)

# The default HTTP port follows the MRD port, so that the servers of one machine differ in both.
PORT_OFFSET = 10_000
# The accept loop runs at least twice a second.
_MAX_HEARTBEAT_AGE_S = 10
_BUCKETS_S = (0.5, 1, 2, 5, 10, 20, 60, 120, 300, 600, 1800)


class Metrics:
    """The metrics of one server. No label contains text of a client."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.heartbeat_time: float | None = (
            None  # the `time.monotonic` of the accept loop; None while it is not running
        )
        ProcessCollector(registry=registry)
        Info("zsdugp", "The release.", registry=registry).info({"version": zsdugp.__version__})
        self.active_scans = Gauge("zsdugp_active_scans", "Scans that count towards --max-scans.", registry=registry)
        self.pending_scans = Gauge("zsdugp_pacs_pending_scans", "Scans that the PACS lacks.", registry=registry)
        self.pacs_failures = Counter("zsdugp_pacs_failures", "Failed spool writes and transfers.", registry=registry)
        self.raw_failures = Counter("zsdugp_save_raw_failures", "Scans that --save-raw lost.", registry=registry)
        self._images = Counter("zsdugp_images", "Final images.", registry=registry)
        scans = Counter("zsdugp_scans", "Ended scans.", ["outcome"], registry=registry)
        self._completed_scans, self._failed_scans = scans.labels("completed"), scans.labels("failed")
        self._duration, self._latency = (
            Histogram(f"zsdugp_scan_{name}_seconds", text, registry=registry, buckets=_BUCKETS_S)
            for name, text in (("duration", "First data to last image."), ("latency", "Last data to last image."))
        )

    @property
    def is_healthy(self) -> bool:
        """Whether the server accepts connections."""
        heartbeat_time = self.heartbeat_time
        return heartbeat_time is not None and time.monotonic() - heartbeat_time < _MAX_HEARTBEAT_AGE_S

    def add_scan(self, report: ScanReport) -> None:
        """Count the scan of `report`, which has just ended."""
        self._images.inc(report.image_count)
        (self._completed_scans if report.error is None else self._failed_scans).inc()
        if report.error is None and report.image_count:
            timings = report.compute_timings()
            self._duration.observe(timings["total_s"])
            self._latency.observe(timings.get("latency_s", 0))


class _RequestHandler(MetricsHandler):
    server: "MonitoringServer"
    timeout = 10  # seconds

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self.registry = self.server.metrics.registry
            super().do_GET()
        elif path != "/health":
            self.send_error(404, "use /health or /metrics")
        elif self.server.metrics.is_healthy:
            self.send_response(200)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"ok\n")
        else:
            self.send_error(503, "starting or stopping")

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()


class MonitoringServer(socketserver.ThreadingTCPServer):
    """Binds `host` and `port` on creation, to serve `metrics`.

    Without a `port`, it takes `mrd_port` plus 10000, or a free port if that is in use or `mrd_port` is 0.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(self, metrics: Metrics, host: str, port: int | None, mrd_port: int) -> None:
        self.metrics, self.address_family = metrics, socket.AF_INET6 if ":" in host else socket.AF_INET
        self._default_port = mrd_port and mrd_port + PORT_OFFSET if port is None else 0
        for candidate in [self._default_port, 0] if port is None else [port]:
            try:
                super().__init__((host, candidate), _RequestHandler)
                return
            except (OSError, OverflowError, TypeError) as error:
                cause = f"{host}:{candidate} ({error})"
        raise ZsdugpError(f"cannot serve metrics on {cause}; choose another --metrics-host or --metrics-port")

    def log_address(self) -> None:
        """Log the URL, with a warning if the default port was not available."""
        host, port = self.socket.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if self._default_port in (0, port):
            logger.info("/health and /metrics are at %s", url)
        else:
            logger.warning("port %d is not available, so /health and /metrics are at %s", self._default_port, url)

    @contextmanager
    def serve_in_background(self) -> Iterator[None]:
        """Answer requests in a thread."""
        threading.Thread(target=self.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()
