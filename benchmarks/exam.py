"""A routine exam through the command line and a warm server, compared with BART in the same run.

    python benchmarks/exam.py [SCAN ...] [--directory DIRECTORY] [--device NAME] [--scaling]

BART runs `ecalib` and 100 iterations of wavelet `pics` on one slice or plane of each scan, and its time is scaled to
the scan. The exit status is 1 if an interface is under 10 times as fast, or the command needs over 4 GB.
--scaling instead compares a scan with one of ten times the slices, repetitions or planes. DIRECTORY keeps the
simulated scans (2.5 GB) for the next run.
"""

import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from common import MEASURE_MEMORY, make_parser, measure_seconds, report_targets
from exam_scans import EXAM, ExamScan
from hosts import start_server
from speed import measure_bart_seconds

from gadget.mrd.byte_reader import ByteReader
from gadget.mrd.decoding import read_messages
from gadget.mrd.encoding import encode_message
from gadget.mrd.protocol import Message, MessageId
from zsdugp.simulation.patterns import Pattern

MIN_SPEED_UP, MAX_BYTES, GROWTH_FACTOR = 10, 4e9, 10
SMALL_SCAN = ExamScan((16, 96, 128), 8, Pattern(2, 6 / 8))


def run_command(path: Path, device: str) -> tuple[float, int]:
    """Return the seconds and the peak bytes of `zsdugp recon` for the scan at `path`."""
    command = [sys.executable, "-c", MEASURE_MEMORY, "zsdugp", "recon", path, "-o", path.with_suffix(".h5")]
    peaks: list[bytes] = []
    seconds = measure_seconds(lambda: peaks.append(subprocess.check_output([*command, "--device", device, "-q"])))
    path.with_suffix(".h5").unlink()
    return seconds, int(peaks[0])


def run_server(path: Path, port: int) -> None:
    """Send the scan at `path` as fast as the server reads it, and receive its previews and images."""
    with socket.create_connection(("127.0.0.1", port)) as connection, path.open("rb") as scan:
        connection.sendall(encode_message(Message(MessageId.CONFIG_NAME, b"zsdugp")))
        with ThreadPoolExecutor(1) as sender, connection.makefile("rb") as response:
            sender.submit(connection.sendfile, scan)
            assert MessageId.IMAGE in {message.id for message in read_messages(ByteReader(response.read))}


def measure_exam(names: list[str], directory: Path, device: str) -> bool:
    print(f"{'seconds':48}{'BART':>8}{'command':>9}{'server':>8}{'command GB':>12}")
    totals, peak_bytes = np.zeros(3), 0
    with start_server(device) as (port, _):
        SMALL_SCAN.write_stream(directory / "warm_up.mrd")
        run_server(directory / "warm_up.mrd", port)
        for name in names:
            scan, path, sample_path = EXAM[name], directory / f"{name}.mrd", directory / f"{name}.npy"
            if not sample_path.exists():
                np.save(sample_path, scan.write_stream(path))
            plane_count = scan.grid[2] if scan.is_volume else scan.grid[0]
            bart_s = plane_count * measure_bart_seconds(np.load(sample_path), directory, repeat_count=2)
            command_s, byte_count = run_command(path, device)
            server_s = measure_seconds(partial(run_server, path, port))
            print(f"{scan!s:48}{bart_s:8.0f}{command_s:9.1f}{server_s:8.1f}{byte_count / 1e9:12.2f}", flush=True)
            totals, peak_bytes = totals + np.array([bart_s, command_s, server_s]), max(peak_bytes, byte_count)
    speed_ups = totals[0] / totals[1:]
    print(f"{'total':48}{totals[0]:8.0f}{totals[1]:9.1f}{totals[2]:8.1f}")
    print(f"{'times the speed of BART':56}{speed_ups[0]:9.1f}{speed_ups[1]:8.1f}")
    return speed_ups.min() >= MIN_SPEED_UP and peak_bytes < MAX_BYTES


def measure_scaling(directory: Path, device: str) -> bool:
    is_met = True
    for counter in ("slice", "repetition", "kspace_encode_step_2"):
        scan, costs = replace(SMALL_SCAN, counter=counter), []
        for depth in (scan.grid[0], GROWTH_FACTOR * scan.grid[0]):
            scan = replace(scan, grid=(depth, *scan.grid[1:]))
            scan.write_stream(directory / "scaling.mrd")
            costs.append(run_command(directory / "scaling.mrd", device))
            print(f"{scan!s:48}{costs[-1][0]:8.1f} s{costs[-1][1] / 1e9:6.2f} GB", flush=True)
        is_met &= (np.divide(*costs[::-1]) <= GROWTH_FACTOR).all()
    return is_met


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("scans", nargs="*", default=list(EXAM), metavar="SCAN", help=", ".join(EXAM))
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        if arguments.scaling:
            return report_targets(measure_scaling(directory, arguments.device))
        return report_targets(measure_exam(arguments.scans, directory, arguments.device))


if __name__ == "__main__":
    sys.exit(main())
