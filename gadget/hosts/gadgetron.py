"""The adapter for the `gadgetron` package, which starts the gadget.

The package's reader loops forever on a closed connection and validates no length, its header parser logs the patient
details that it cannot convert, and it turns errors into a normal close. The gadget therefore uses the socket directly.
"""

import gc
from typing import Any

from gadget.runtime import tune_process


def defer_preamble_read() -> None:
    """Stop the package from reading the configuration and the header, which it does before it imports a gadget.

    zsdugp_gadget.pth calls this at interpreter start-up, if the command is `-m gadgetron PORT gadget run`.
    """
    tune_process()

    from gadgetron.external.connection import Connection

    Connection._read_config = Connection._read_header = lambda _: (None, None)


def run_gadget(connection: Any) -> None:
    """Serve the scan of a `gadgetron.external.Connection`."""
    tune_process()

    from gadget.config import HostSettings
    from gadget.hosts.connection import MrdConnection
    from gadget.hosts.session import Session
    from gadget.mrd.protocol import Message, MessageId
    from zsdugp.config.limits import get_physical_memory_bytes

    wrapper, raw = connection.socket, connection.raw_bytes
    wrapper.close = lambda: None  # it would send a second close message
    preamble = [Message(MessageId.CONFIG_TEXT, raw.config), Message(MessageId.HEADER, raw.header)]
    # No timeout: Gadgetron sends nothing while an upstream gadget accumulates data.
    session = Session(MrdConnection(wrapper.socket, timeout_s=None), HostSettings(), "scan")
    session.is_gadgetron, session.max_image_bytes = True, get_physical_memory_bytes()
    session.run([] if raw.header is None else preamble)
    gc.freeze()  # shortens the exit, for which the client waits
