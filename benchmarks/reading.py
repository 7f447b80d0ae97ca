"""Time and memory of reading and assembling a large file, compared with a plain h5py read.

    python benchmarks/reading.py

It writes a file of 1 GB to the temporary directory. The exit status is 1 if a target is missed.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from common import measure_median_seconds, report_targets
from ismrmrd.hdf5 import acquisition_dtype

from gadget.mrd.builders import make_header

MAX_TIME_RATIO, MAX_MEMORY_RATIO, MAX_GROWTH, MAX_INSPECT_SECONDS = 3, 2.5, 10, 1
_REPORT = (
    "; print(time.perf_counter() - start, pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
)
H5PY_READ = (
    "import pathlib, sys, time, h5py; start = time.perf_counter(); table = h5py.File(sys.argv[1])['dataset/data'][:]"
)
ZSDUGP_READ = (
    "import gadget.runtime; gadget.runtime.tune_process();"
    "import sys, time, pathlib, zsdugp; from gadget.sources.hdf5 import read_scan;"
    "from gadget.assembly import assembler, sorting; from gadget.mrd.header import parse_header;"
    "start = time.perf_counter(); scan = read_scan(pathlib.Path(sys.argv[1])); header = parse_header(scan.header_xml);"
    "frames, settings = sorting.sort_frames(header, scan.acquisitions), zsdugp.Settings();"
    "items = (assembler.assemble_frame(frame, header, settings) for frame in frames);"
    "[item.lines.to_dense(item.frame.grid.solved_shape)[0].shape for item in items]"
)


def write_scan(path: Path, slice_count: int, coil_count: int, line_count: int, sample_count: int) -> None:
    """Write fully sampled noise, with twofold readout oversampling."""
    table = np.zeros(line_count, acquisition_dtype)
    heads, rng = table["head"], np.random.default_rng(0)
    heads["number_of_samples"], heads["center_sample"], heads["active_channels"] = (
        sample_count,
        sample_count // 2,
        coil_count,
    )
    heads["idx"]["kspace_encode_step_1"], heads["slice_dir"] = np.arange(line_count), (0, 0, 1)
    for row in table:
        row["data"], row["traj"] = (
            rng.standard_normal(2 * coil_count * sample_count, np.float32),
            np.zeros(0, np.float32),
        )
    encoded, recon = (1, line_count, sample_count), (1, line_count, sample_count // 2)
    with h5py.File(path, "w") as file:
        file.create_dataset(
            "dataset/xml", data=[make_header(encoded, encoded, recon=(recon, recon))], dtype=h5py.string_dtype("ascii")
        )
        data = file.create_dataset("dataset/data", (slice_count * line_count,), acquisition_dtype)
        for index in range(slice_count):
            heads["idx"]["slice"], heads["position"] = index, (0, 0, index)
            data[index * line_count : (index + 1) * line_count] = table


def measure_programs(*jobs: tuple[str, Path]) -> np.ndarray:
    """Return (job, 2): seconds without the imports, and peak bytes with them, as medians of five interleaved runs."""
    commands = [[sys.executable, "-c", program + _REPORT, path] for program, path in jobs]
    runs = [[subprocess.check_output(command).split() for command in commands] for _ in range(5)]
    return np.median(np.array(runs, float), axis=0) * (1, 1024)


def main() -> int:
    is_met = True
    with tempfile.TemporaryDirectory() as directory:
        path, small = Path(directory, "scan.h5"), Path(directory, "small.h5")
        for slice_count, *shape in ((30, 32, 256, 512), (120, 8, 256, 512)):
            write_scan(path, slice_count, *shape)
            write_scan(small, slice_count // 10, *shape)
            os.sync()  # otherwise the first runs would wait for the disk
            (h5py_s, _), (total_s, peak), (h5py_tenth_s, _), (tenth_s, _) = measure_programs(
                (H5PY_READ, path), (ZSDUGP_READ, path), (H5PY_READ, small), (ZSDUGP_READ, small)
            )
            size = path.stat().st_size
            inspect_s = measure_median_seconds(lambda: subprocess.check_output(["zsdugp", "inspect", small]))
            print(
                f"{size / 1e9:.2f} GB, {slice_count} slices of {shape[0]} coils: h5py {h5py_s:.2f} s, "
                f"zsdugp {total_s:.2f} s, {total_s / h5py_s:.2f} x; peak {peak / size:.2f} x the file; "
                f"{total_s / tenth_s:.1f} x the time of a tenth (h5py: {h5py_s / h5py_tenth_s:.1f} x), "
                f"which `inspect` reads in {inspect_s:.2f} s"
            )
            is_met &= total_s < MAX_TIME_RATIO * h5py_s and peak < MAX_MEMORY_RATIO * size
            is_met &= total_s < MAX_GROWTH * tenth_s and inspect_s < MAX_INSPECT_SECONDS
    return report_targets(is_met)


if __name__ == "__main__":
    sys.exit(main())
