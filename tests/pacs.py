"""A DICOM receiver for tests, on a free port of the loopback interface."""

from contextlib import ExitStack, contextmanager

import pytest
from pydicom.uid import ImplicitVRLittleEndian, MRImageStorage

pynetdicom = pytest.importorskip("pynetdicom", reason="the extra pacs is not installed")
VERIFICATION = "1.2.840.10008.1.1"
ABORT = -1


class Receiver:
    """Answers with `statuses` in turn, and then with success. `datasets` holds the stored images by UID."""

    def __init__(self):
        self.address, self.statuses, self.datasets, self.calling_titles = "", [], {}, set()

    def handle_store(self, event):
        status = self.statuses.pop(0) if self.statuses else 0
        self.calling_titles.add(event.assoc.requestor.ae_title)
        if status == ABORT:
            event.assoc.abort()
        elif status in (0, 0xB000):
            event.dataset.file_meta = event.file_meta
            self.datasets[event.dataset.SOPInstanceUID] = event.dataset
        return status


@contextmanager
def start_receiver():
    """Yield a `Receiver` with the AE title ARCHIVE, which accepts only DICOM's default transfer syntax."""
    entity, receiver = pynetdicom.AE("ARCHIVE"), Receiver()
    entity.require_called_aet = True
    for sop_class in (MRImageStorage, VERIFICATION):
        entity.add_supported_context(sop_class, ImplicitVRLittleEndian)
    sockets = ExitStack()  # pynetdicom leaves a reset connection open
    handlers = [
        (pynetdicom.evt.EVT_C_STORE, receiver.handle_store),
        (pynetdicom.evt.EVT_CONN_OPEN, lambda event: sockets.enter_context(event.assoc.dul.socket.socket)),
    ]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers)
    receiver.address = f"ARCHIVE@127.0.0.1:{server.server_address[1]}"
    try:
        yield receiver
    finally:
        entity.shutdown()
        sockets.close()
