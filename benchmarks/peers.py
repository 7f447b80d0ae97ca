"""BART commands applied to NumPy arrays."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np


def run_bart(command: str, *arrays: np.ndarray) -> np.ndarray:
    """Return the output of `command`. Arrays are (contrast, coil, y, x) with even sizes; contrasts map to echoes."""
    with tempfile.TemporaryDirectory() as directory:
        for index, array in enumerate(arrays):
            contrast_count, coil_count, row_count, column_count = array.shape
            header = f"# Dimensions\n{column_count} {row_count} 1 {coil_count} 1 {contrast_count}\n"
            Path(directory, f"in{index}.hdr").write_text(header)
            array.astype(np.complex64).tofile(Path(directory, f"in{index}.cfl"))
        inputs = [f"in{index}" for index in range(len(arrays))]
        subprocess.run(["bart", *command.split(), *inputs, "out"], cwd=directory, check=True, capture_output=True)
        sizes = [int(size) for size in Path(directory, "out.hdr").read_text().splitlines()[1].split()]
        return np.fromfile(Path(directory, "out.cfl"), np.complex64).reshape(-1, sizes[3], sizes[1], sizes[0])


def run_pics(kspace: np.ndarray, maps: np.ndarray, regulariser: str, iteration_count: int = 100) -> np.ndarray:
    """Return complex images (contrast, y, x). The weight in `regulariser` is in the units of `kspace`."""
    pattern = kspace.any(1, keepdims=True)
    return run_bart(f"pics -w1 -i{iteration_count} -R {regulariser} -p", pattern, kspace, maps)[:, 0]
