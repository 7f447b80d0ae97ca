"""Calibration with wrap-around, and with many channels."""

import shutil
import subprocess

import numpy as np
import pytest

import zsdugp
from tests.helpers import (
    fft,
    ifft,
    make_acquisitions,
    nrmse,
    rss,
    simulate_head_scan,
)
from tests.scans import (
    CALIBRATION_AND_IMAGING,
    SHAPE,
    make_scan_header,
    reconstruct_magnitude,
)
from zsdugp.calibration import preparation


def fold_fov(coil_images):
    folded = coil_images[:, 24:136].copy()
    folded[:, :24] += coil_images[:, 136:]
    folded[:, -24:] += coil_images[:, :24]
    return folded


@pytest.mark.skipif(not shutil.which("bart"), reason="bart is not on PATH")
@pytest.mark.parametrize("acceleration", [2, 3])
def test_wrap_around_error_is_below_bart_with_two_map_sets(acceleration, tmp_path):
    scan, line = simulate_head_scan((160, 96), 8, 100), np.arange(112)
    folded, clean = (fft(fold_fov(ifft(kspace))) for kspace in (scan.kspace, scan.clean_kspace))
    mask = ((line % acceleration == 0) | (abs(line - 55.5) < 12)) & (line >= 28)
    kspace = (folded * mask[:, None]).astype(np.complex64)
    (tmp_path / "k.hdr").write_text("# Dimensions\n96 112 1 8\n")
    kspace.tofile(tmp_path / "k.cfl")
    subprocess.run(["bart", "ecalib", "-m2", "k", "maps"], cwd=tmp_path, check=True, capture_output=True)
    bart_errors, truth = [], rss(clean)
    for weight in (0.0003, 0.001, 0.003, 0.01):
        command = f"bart pics -S -i100 -l1 -r{weight} k maps out"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        images = np.fromfile(tmp_path / "out.cfl", np.complex64).reshape(2, 112, 96)
        bart_errors.append(nrmse(np.linalg.norm(images, axis=0), truth))
    assert nrmse(abs(zsdugp.reconstruct(kspace[None, :, None]).image[0, 0]), truth) < min(bart_errors)


def test_channels_are_compressed_before_calibration(monkeypatch):
    """Reported in bart#308."""

    def record_coil_count(*arguments):
        coil_counts.append(arguments[2].shape[1])
        return estimate_maps(*arguments)

    coil_counts, estimate_maps = [], preparation.estimate_maps
    monkeypatch.setattr(preparation, "estimate_maps", record_coil_count)
    kspace = simulate_head_scan(SHAPE, 128, 200).kspace * (np.arange(128) % 50 > 0)[:, None, None]  # 3 zero channels
    lines = make_acquisitions(kspace, range(20, 44), flags=CALIBRATION_AND_IMAGING)
    lines += make_acquisitions(kspace, range(44, 64, 2))
    assert nrmse(reconstruct_magnitude(make_scan_header(), lines), rss(kspace)) < 0.06
    assert coil_counts == [16]
