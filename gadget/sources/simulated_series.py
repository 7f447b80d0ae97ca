"""A simulated fMRI or diffusion series as a raw EPI scan."""

from collections.abc import Iterator

import numpy as np
from ismrmrd import Acquisition

from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions, simulate_epi_header


def simulate_series_scan(
    kspace: np.ndarray, protocol: EpiProtocol, table: tuple[np.ndarray, np.ndarray] | None = None, seed: int = 0
) -> tuple[bytes, Iterator[Acquisition]]:
    """Return the XML header and the acquisitions of a series.

    Args:
        kspace: (repetition, [slice,] coil, y, x), without noise.
        protocol: the sampling and the noise.
        table: for a diffusion scan, the b-value in s/mm^2 and the direction (xyz) of each repetition.
        seed: of the noise.
    """
    sequence_xml = ""
    if table is not None:
        sequence_xml = "<diffusionDimension>repetition</diffusionDimension>" + "".join(
            f"<diffusion><gradientDirection><rl>{x:.6f}</rl><ap>{y:.6f}</ap><fh>{z:.6f}</fh></gradientDirection>"
            f"<bvalue>{b_value:g}</bvalue></diffusion>"
            for b_value, (x, y, z) in zip(*table, strict=True)
        )
    kspace = kspace if kspace.ndim == 5 else kspace[:, None]
    header_xml = simulate_epi_header(kspace.shape, protocol, sequence_xml)
    return header_xml, simulate_epi_acquisitions(kspace, protocol, seed=seed)
