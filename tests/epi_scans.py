"""A small simulated EPI scan."""

import numpy as np

from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions, simulate_epi_header
from tests.helpers import simulate_head_scan

EPI_KSPACE = simulate_head_scan((64, 56), 6, 200).clean_kspace
# The standard deviation of noise that gives an SNR of about 100.
EPI_NOISE_STD = 0.01 * float(np.linalg.norm(EPI_KSPACE)) / 64


def make_epi_scan(repetition_count=1, slice_count=1, kspace=EPI_KSPACE, **fields):
    """Return the header and the readouts of `kspace` (coil, y, x). `fields` are those of `EpiProtocol`."""
    series, protocol = np.broadcast_to(kspace, (repetition_count, slice_count, *kspace.shape)), EpiProtocol(**fields)
    return simulate_epi_header(series.shape, protocol), list(simulate_epi_acquisitions(series, protocol))
