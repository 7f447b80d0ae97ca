"""Transfer of DICOM files to a PACS by C-STORE, with pynetdicom from the extra `pacs`."""

from __future__ import annotations

import logging
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zsdugp.errors import InputError, SettingsError, ZsdugpError

if TYPE_CHECKING:
    from pydicom import Dataset
    from pynetdicom.association import Association

logger = logging.getLogger(__name__)

DEFAULT_CALLING_TITLE = "ZSDUGP"
_CONNECT_TIMEOUT_S, _RESPONSE_TIMEOUT_S = 10, 60
# An AE title has at most 16 printable ASCII characters, without a backslash (DICOM PS3.5, 6.2).
_TITLE_PATTERN = r"(?! )[ -\[\]-~]{1,16}"
_ADDRESS_PATTERN = rf"({_TITLE_PATTERN})@(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+):([0-9]{{1,5}})"


class PacsError(ZsdugpError):
    """The PACS has not confirmed every image."""


class AssociationError(PacsError):
    """The PACS is unreachable or refuses this sender, whatever the images."""


class PacsClient:
    """Sends to `address`, TITLE@HOST:PORT, from the AE title `calling_title`. Creating it opens no connection."""

    def __init__(self, address: str, calling_title: str = DEFAULT_CALLING_TITLE) -> None:
        if not (match := re.fullmatch(_ADDRESS_PATTERN, address)) or not 0 < int(match[3]) < 2**16:
            raise SettingsError(
                f"--pacs is {address!r}; write TITLE@HOST:PORT, with an AE title of at most 16 ASCII characters"
            )
        if not re.fullmatch(_TITLE_PATTERN, calling_title):
            raise SettingsError(f"--ae-title is {calling_title!r}; write 1 to 16 ASCII characters, without a backslash")
        if find_spec("pynetdicom") is None:
            raise SettingsError("--pacs needs pynetdicom; run: pip install 'zsdugp[pacs]'")
        self.address, self.calling_title = address, calling_title
        self._title, self._host, self._port = match[1], match[2].strip("[]"), int(match[3])
        self._sockets: set[socket.socket] = set()  # of the open associations
        self._is_cancelled = False

    def send_echo(self) -> None:
        """Raise `PacsError` unless the PACS answers a C-ECHO."""
        from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

        with self._open_association(Verification) as association:
            if association.send_c_echo().get("Status") != 0:
                raise PacsError(f"{self.address} did not confirm a C-ECHO; see its log")

    def store_files(self, paths: Sequence[Path]) -> None:
        """Send the MR images `paths`, which are only read. Raise `PacsError` at the first that is not confirmed."""
        from pydicom.uid import MRImageStorage
        from pynetdicom.status import code_to_category

        warnings = set()
        with self._open_association(MRImageStorage) as association:
            for index, path in enumerate(paths):
                dataset, status = _read_mr_image(path), None
                with suppress(RuntimeError):  # the PACS has ended the association
                    status = association.send_c_store(dataset).get("Status")
                if status is None or code_to_category(status) not in ("Success", "Warning"):
                    cause = "the connection ended or timed out" if status is None else f"status 0x{status:04X}"
                    raise PacsError(f"{self.address} stored {index} of {len(paths)} images ({cause})")
                if status:
                    warnings.add(f"{self.address} stored images with the warning status 0x{status:04X}")
                if not dataset.get("PatientID"):
                    warnings.add("the images have no patient ID, so the PACS cannot match them to a patient")
        for text in sorted(warnings):
            logger.warning("%s", text)

    def cancel_transfers(self) -> None:
        """Make every running and later `store_files` raise `PacsError`. Thread-safe."""
        self._is_cancelled = True
        for tcp_socket in self._sockets.copy():
            _shut_down_socket(tcp_socket)

    @contextmanager
    def _open_association(self, sop_class: str) -> Iterator[Association]:
        from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
        from pynetdicom import AE, evt

        if self._is_cancelled:
            raise AssociationError(f"the transfer to {self.address} was cancelled")
        tcp_socket: Any = None

        def register_socket(event: Any) -> None:
            nonlocal tcp_socket
            if tcp_socket is None:  # the first message is the association request, which precedes the connect
                self._sockets.add(tcp_socket := event.assoc.dul.socket.socket)
                tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        logging.getLogger("pynetdicom").propagate = False  # its records can contain patient details
        entity = AE(self.calling_title)
        entity.connection_timeout = _CONNECT_TIMEOUT_S
        entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = _RESPONSE_TIMEOUT_S
        entity.add_requested_context(sop_class, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
        try:
            handlers: Any = [(evt.EVT_ACSE_SENT, register_socket)]
            try:
                association = entity.associate(self._host, self._port, ae_title=self._title, evt_handlers=handlers)
            except (OSError, UnicodeError) as error:
                raise AssociationError(f"cannot resolve the host of {self.address} ({error})") from None
            if not association.is_established:
                raise AssociationError(self._describe_failure(association))
            yield association
            association.release()
        finally:
            if tcp_socket is not None:
                self._sockets.discard(tcp_socket)
                _shut_down_socket(tcp_socket)
                tcp_socket.close()  # pynetdicom leaves a failed connection open

    def _describe_failure(self, association: Association) -> str:
        if association.is_rejected:
            return f"{self.address} rejected the AE title {self.calling_title} or its own; register the sender there"
        if association.rejected_contexts:
            return f"{self.address} does not accept this service (MR Image Storage or Verification)"
        return f"cannot connect to {self.address}, or it did not answer in DICOM"


def list_dicom_files(directory: Path) -> list[Path]:
    """Return the .dcm files in `directory` and below it, except those in hidden staging directories."""
    paths = (path for path in directory.rglob("*.dcm") if path.is_file())
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts))


def _shut_down_socket(tcp_socket: socket.socket) -> None:
    """This ends pynetdicom's thread, which would keep the process alive."""
    with suppress(OSError):
        tcp_socket.shutdown(socket.SHUT_RDWR)


def _read_mr_image(path: Path) -> Dataset:
    from pydicom import dcmread
    from pydicom.uid import MRImageStorage

    try:
        dataset = dcmread(path)
        is_complete = len(dataset.PixelData) >= dataset.Rows * dataset.Columns * dataset.BitsAllocated // 8
        if dataset.SOPClassUID == MRImageStorage and dataset.SOPInstanceUID and is_complete:
            return dataset
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception:  # pydicom raises many exception types for a damaged file
        pass
    raise InputError(f"{path} is damaged, or is not an uncompressed DICOM MR image; give a DICOM output of zsdugp")
