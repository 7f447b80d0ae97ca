import shutil
import subprocess

import numpy as np
import pytest
import torch

from tests.helpers import rss, simulate_head_scan
from zsdugp.calibration.espirit import compute_espirit_maps
from zsdugp.operators.fourier import crop_or_pad
from zsdugp.simulation.scanner import simulate_coil_maps


def compute_maps(kspace):
    block = crop_or_pad(torch.from_numpy(kspace)[None], (24, 24))
    return compute_espirit_maps([block], kspace.shape[1:]).vectors[0, 0, :, 0].numpy()


def compute_map_cosines(maps, reference_maps, kspace):
    """Return the cosine between `maps` and `reference_maps` (coil, y, x) at each pixel of the object."""
    cosine = abs((maps.conj() * reference_maps).sum(0)) / np.linalg.norm(reference_maps, axis=0).clip(1e-9)
    return cosine[rss(kspace) > 0.15 * np.quantile(rss(kspace), 0.99)]


@pytest.mark.parametrize("shape", [(96, 80), (75, 101)])
def test_espirit_maps_match_simulated_sensitivities(shape):
    kspace = simulate_head_scan(shape).kspace * 60
    assert compute_map_cosines(compute_maps(kspace), simulate_coil_maps(shape, 8), kspace).min() > 0.995


@pytest.mark.skipif(not shutil.which("bart"), reason="bart is not on PATH")
@pytest.mark.parametrize("source", ["simulated", "brain_t1_8ch"])
def test_espirit_maps_match_bart(source, tmp_path, request):
    if source == "simulated":
        kspace = simulate_head_scan().kspace * 60
    else:
        kspace = np.load(request.getfixturevalue("reference_data") / f"data/kspace/{source}.npz")["kspace"][0]
        kspace = (kspace / abs(kspace[:, :8, :8]).mean()).astype(np.complex64)
    coil_count, line_count, sample_count = kspace.shape
    (tmp_path / "kspace.hdr").write_text(f"# Dimensions\n{sample_count} {line_count} 1 {coil_count}\n")
    kspace.tofile(tmp_path / "kspace.cfl")
    subprocess.run(["bart", "ecalib", "-m1", "kspace", "maps"], cwd=tmp_path, check=True, capture_output=True)
    bart_maps = np.fromfile(tmp_path / "maps.cfl", np.complex64).reshape(kspace.shape)
    assert np.quantile(compute_map_cosines(compute_maps(kspace), bart_maps, kspace), 0.01) > 0.999
