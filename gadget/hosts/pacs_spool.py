"""A server's queue of scans for a PACS. It is on disk, so it survives a failed transfer and a restart."""

import logging
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from ismrmrd import Image

from gadget.hosts.monitoring import Metrics
from gadget.hosts.private_files import ENTRY_PATTERN, make_entry_name, make_private_directory
from gadget.mrd.protocol import Message, MessageId
from gadget.sinks.atomic import write_directory_atomically
from gadget.sinks.fingerprint import ScanIdentity
from gadget.sinks.pacs import AssociationError, PacsClient, list_dicom_files
from gadget.sinks.registry import get_format
from gadget.sinks.spool import ImageSpool, StoredImage, sort_images
from gadget.sources.statistics import AcquisitionStatistics
from zsdugp.errors import describe_error

logger = logging.getLogger(__name__)

_RETRY_INTERVAL_S = 60
_SHUTDOWN_TIMEOUT_S = 2


class PacsSpool:
    """Keeps each scan as DICOM files in a subdirectory of `directory`, until `client` has stored all of them."""

    def __init__(self, client: PacsClient, directory: Path, metrics: Metrics) -> None:
        make_private_directory(directory, "--pacs-spool")
        self._client, self._directory, self._failures = client, directory, metrics.pacs_failures
        metrics.pending_scans.set_function(lambda: len(self.list_pending_scans()))
        self._wakeup, self._is_stopping = threading.Event(), False
        self._logged_errors: dict[Path, str] = {}

    def list_pending_scans(self) -> list[Path]:
        """Return the directories that the PACS has not confirmed, oldest first."""
        paths = self._directory.glob("zsdugp-*")
        return sorted(path for path in paths if re.fullmatch(ENTRY_PATTERN, path.name) and not path.is_symlink())

    def spool_images(self, header_xml: bytes, images: Iterator[Image], scan_name: str) -> Iterator[Image]:
        """Yield `images`, and queue them once the scan has ended without error. A write error only logs."""
        stored: list[StoredImage] = []
        with ExitStack() as stack:
            spool = None
            for image in images:
                try:
                    spool = spool or stack.enter_context(closing(ImageSpool(self._directory)))
                    stored.append(spool.store(image))
                except OSError as error:
                    self._log_write_error(scan_name, error.strerror)
                    yield image
                    yield from images
                    return
                yield image
            try:
                if stored:
                    self._write_scan(header_xml, stored)
            except Exception as error:
                self._log_write_error(scan_name, describe_error(error))

    @contextmanager
    def send_in_background(self) -> Iterator[None]:
        """Run a thread that sends the pending scans at once, after each new scan, and periodically."""
        thread = threading.Thread(target=self._send_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping = True
            self._wakeup.set()
            self._client.cancel_transfers()
            thread.join(_SHUTDOWN_TIMEOUT_S)

    def _write_scan(self, header_xml: bytes, images: list[StoredImage]) -> None:
        directory = self._directory / make_entry_name()
        identity = ScanIdentity(directory, Message(MessageId.HEADER, header_xml), AcquisitionStatistics())
        with write_directory_atomically(directory, lambda: None) as temporary_path:
            get_format("dicom").load_module().write_images(temporary_path, sort_images(images), identity)
            temporary_path.chmod(0o700)
        self._wakeup.set()

    def _log_write_error(self, scan_name: str, cause: str | None) -> None:
        self._failures.inc()
        logger.error("%s: the images will not reach the PACS, because --pacs-spool failed: %s", scan_name, cause)

    def _send_until_stopped(self) -> None:
        while not self._is_stopping:
            self._send_pending_scans()
            self._wakeup.wait(_RETRY_INTERVAL_S)
            self._wakeup.clear()

    def _send_pending_scans(self) -> None:
        for directory in self.list_pending_scans():
            try:
                self._client.store_files(paths := list_dicom_files(directory))
                shutil.rmtree(directory)
            except Exception as error:
                if self._is_stopping:
                    return
                self._failures.inc()
                if self._logged_errors.get(directory) != str(error):
                    logger.error("PACS: %s; %s is kept, and will be sent again", error, directory)
                self._logged_errors[directory] = str(error)
                if isinstance(error, AssociationError):  # the other scans would wait for the same timeout
                    return
            else:
                self._logged_errors.pop(directory, None)
                logger.info("PACS: %s stored %s (%d files)", self._client.address, directory.name, len(paths))
