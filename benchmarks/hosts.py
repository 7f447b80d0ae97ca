"""The overhead of the inline hosts over the Python call, the preview latency, and a server's memory over time.

    python benchmarks/hosts.py [--device NAME] [--scans COUNT]

The exit status is 1 if a target is missed: the first preview within 0.5 s of its last readout, under 10%
added to the Python call, and constant memory. The first two are set on the first scan. It reads /proc, so needs Linux.
"""

import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from common import make_parser, measure_seconds, report_targets
from speed import TARGET_SCAN, Scan

import zsdugp
from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_messages
from gadget.mrd.encoding import encode_message
from gadget.mrd.protocol import Message, MessageId
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_scan

SCANS = (TARGET_SCAN, Scan((64, 64), 4, 2), Scan((101, 256), 1, 1), Scan((192, 192), 8, 3, 6), Scan((512, 512), 32, 4))
HOST_REPEAT_COUNT = 15
MAX_MEMORY_GROWTH = 0.05
CLOSE = encode_message(Message(MessageId.CLOSE))


class Workload:
    """One scan as arrays and as MRD messages. Each `run_` method reconstructs it through one interface."""

    def __init__(self, kspace: np.ndarray, noise: np.ndarray, header_xml: bytes, readouts: list) -> None:
        self.kspace, self.noise = kspace, noise
        self.header = encode_message(Message(MessageId.HEADER, header_xml))
        self.first_slice = b"".join(encode_message(readout) for readout in readouts if readout.idx.slice == 0)
        self.data = b"".join(map(encode_message, readouts)) + CLOSE

    @classmethod
    def from_scan(cls, scan: Scan) -> "Workload":
        pattern, simulated = Pattern(scan.acceleration, 5 / 8), simulate_scan(scan.shape, scan.coil_count, seed=7)
        slices = np.broadcast_to(simulated.kspace, (scan.slice_count, *simulated.kspace.shape))
        kspace = (slices * pattern.embedded_lines(scan.shape[0])[:, None])[:, None, :, None]
        readouts = simulate_acquisitions(slices, simulated.noise, pattern)
        return cls(kspace, simulated.noise, simulate_header(scan.shape, pattern), readouts)

    def encode_preamble(self, **settings: object) -> bytes:
        text = Message(MessageId.TEXT, json.dumps({"parameters": settings}).encode())
        return encode_message(Message(MessageId.CONFIG_NAME, b"zsdugp")) + self.header + encode_message(text)

    def run_python(self, **settings: object) -> None:
        result = zsdugp.reconstruct(self.kspace, noise=self.noise, settings=zsdugp.Settings(**settings))
        if result.settings.qalas_protocol:
            zsdugp.match_qalas(result.image, result.settings, noise_std=result.noise_std)

    def run_command(self, **settings: object) -> None:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        command = ["zsdugp", "recon", "-", "-o", "-", "-q", *flags]
        subprocess.run(command, input=self.header + self.data, stdout=subprocess.PIPE, check=True)

    def run_gadget(self, **settings: object) -> None:
        properties = "".join(f'<property name="{name}" value="{value}"/>' for name, value in settings.items())
        config = encode_message(Message(MessageId.CONFIG_TEXT, f"<configuration>{properties}</configuration>".encode()))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [sys.executable, "-m", "gadgetron", str(listener.getsockname()[1]), "gadget", "run"]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL), listener.accept()[0] as connection:
                assert count_response_images(connection, config + self.header + self.data)

    def run_server(self, port: int, **settings: object) -> None:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            assert count_response_images(connection, self.encode_preamble(**settings) + self.data)

    def measure_preview_seconds(self, port: int) -> float:
        """Return the latency of the first preview, without a close message to mark the end of the slice."""
        with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as file:
            connection.sendall(self.encode_preamble() + self.first_slice)
            start_time, messages = time.perf_counter(), read_messages(ByteReader(file.read))
            assert next(messages).id == MessageId.IMAGE
            seconds = time.perf_counter() - start_time
            connection.shutdown(socket.SHUT_WR)
            list(messages)
        self.run_server(port, method="zero-fill", preview=False)  # waits until the cancelled solve has stopped
        return seconds


def count_response_images(connection: socket.socket, stream: bytes) -> int:
    """Send `stream`, and return the number of images received."""
    connection.sendall(stream)
    connection.shutdown(socket.SHUT_WR)
    with connection.makefile("rb") as file:
        return sum(message.id == MessageId.IMAGE for message in read_messages(ByteReader(file.read)))


@contextmanager
def start_server(device: str) -> Iterator[tuple[int, int]]:
    """Yield the port and the process id of a `zsdugp serve`."""
    with subprocess.Popen(["zsdugp", "serve", "--port", "0", "--device", device], stderr=subprocess.PIPE) as process:
        try:
            yield int(process.stderr.readline().rpartition(b":")[2]), process.pid
        finally:
            process.terminate()
            process.communicate()


def measure_interleaved(jobs: dict[str, Callable[[], object]], repeat_count: int) -> dict[str, float]:
    """Return the median seconds of each job after a warm-up. Interleaving cancels any drift in machine speed."""
    runs = [{name: measure_seconds(job) for name, job in jobs.items()} for _ in range(1 + repeat_count)]
    return {name: statistics.median(run[name] for run in runs[1:]) for name in jobs}


def measure_scan(scan: Scan, device: str, port: int) -> bool:
    workload = Workload.from_scan(scan)
    warm_jobs = {
        "Python": lambda: workload.run_python(device=device),
        "server": lambda: workload.run_server(port),
        "no preview": lambda: workload.run_server(port, preview=False),
    }
    cold_jobs = {
        "gadget": lambda: workload.run_gadget(device=device),
        "pipe": lambda: workload.run_command(device=device),
    }
    times = measure_interleaved(warm_jobs, HOST_REPEAT_COUNT) | measure_interleaved(cold_jobs, 1)
    preview = statistics.median(workload.measure_preview_seconds(port) for _ in range(HOST_REPEAT_COUNT))
    print(f"{scan}: first preview after {preview:.3f} s")
    for name, seconds in times.items():
        print(f"  {name:12} {seconds:7.3f} s {seconds / times['Python']:6.2f} x the Python call's", flush=True)
    return preview < 0.5 and times["server"] < 1.1 * times["Python"]


def has_constant_memory(scan_count: int, device: str) -> bool:
    """Serve three scans in rotation. Every fifth is truncated at a random offset, half of those with random bytes."""
    scans = Scan((128, 128), 8, 3), Scan((101, 256), 1, 1), Scan((64, 64), 4, 2, 3)
    workloads = list(map(Workload.from_scan, scans))
    rng, megabytes = random.Random(0), []
    with start_server(device) as (port, process_id):
        for index in range(scan_count):
            workload = workloads[index % len(workloads)]
            stream = workload.encode_preamble(preset="fast") + workload.data
            if is_corrupt := index % 5 == 4:
                stream = stream[: rng.randrange(len(stream))] + rng.randbytes(100_000 * (index % 2))
            with socket.create_connection(("127.0.0.1", port)) as connection:
                assert count_response_images(connection, stream) or is_corrupt
            status = Path(f"/proc/{process_id}/status").read_text()
            megabytes.append(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) / 1e3)
    fifths = [statistics.median(part) for part in np.array_split(megabytes, 5)]
    print(f"resident MB in each fifth of {scan_count} scans:", *(f"{value:.0f}" for value in fifths))
    return fifths[-1] < (1 + MAX_MEMORY_GROWTH) * fifths[0]


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scans", type=int, default=len(SCANS), metavar="COUNT", help="number of scan sizes to time")
    arguments = parser.parse_args()
    with start_server(arguments.device) as (port, _):
        results = [measure_scan(scan, arguments.device, port) for scan in SCANS[: arguments.scans]]
    is_met = has_constant_memory(200, arguments.device) and all(results[:1])
    return report_targets(is_met)


if __name__ == "__main__":
    sys.exit(main())
