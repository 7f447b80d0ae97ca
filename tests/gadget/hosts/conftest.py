import threading
from contextlib import ExitStack

import pytest

from gadget.config import HostSettings
from gadget.hosts.server import Server, ServerLimits
from tests.streams import CLOSE, send_request


@pytest.fixture(scope="module")
def start_server():
    """Yield a function that starts a server in this process, on a free port of the loopback interface."""
    with ExitStack() as stack:

        def start_one_server(
            max_scan_count=8, timeout_s=60, max_scan_bytes=1e9, prior=None, services=None, b0_map=None, **settings
        ):
            limits = ServerLimits(max_scan_count, timeout_s, max_scan_bytes)
            defaults = HostSettings(**({"preset": "fast"} | settings))
            server = Server("127.0.0.1", 0, defaults, limits, prior, services, b0_map)
            thread = threading.Thread(target=server.serve)
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.stop)
            assert send_request(server.address, CLOSE).is_closed  # waits for the warm-up
            return server.address

        yield start_one_server


@pytest.fixture(scope="module")
def server(start_server):
    return start_server()
