import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import add_noise, fft, ifft, nrmse, simulate_head_scan, simulate_volume_kspace, solve_slice
from zsdugp.backend.cuda import release_memory
from zsdugp.config.methods import METHODS
from zsdugp.simulation.patterns import Pattern

pytestmark = pytest.mark.cuda


def make_slices(slice_count, shape=(96, 80), n_coils=8, acceleration=3):
    """(slice, 1, coil, 1, y, x)"""
    lines = Pattern(acceleration, 5 / 8).embedded_lines(shape[0])[:, None]
    return np.stack([simulate_head_scan(shape, n_coils, seed=seed % 3).kspace * lines for seed in range(slice_count)])[
        :, None, :, None
    ]


def reconstruct_on(device, kspace, **settings):
    return zsdugp.reconstruct(kspace, settings=zsdugp.Settings(device=device, **settings))


@contextmanager
def limit_memory(byte_count):
    release_memory(torch.device("cuda"))
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + byte_count) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("shape", "n_coils", "acceleration"), [((96, 80), 8, 3), ((63, 71), 1, 1), ((64, 64), 20, 2)])
def test_gpu_image_matches_cpu_and_is_deterministic(method, shape, n_coils, acceleration):
    kspace = make_slices(2, shape, n_coils, acceleration)
    settings = {"method": method, "preset": "fast", "paper_rounds": 2, "paper_steps": 10}
    result = reconstruct_on("cuda", kspace, **settings)
    assert result.device.startswith("cuda")
    assert nrmse(result.image, reconstruct_on("cpu", kspace, **settings).image) < 0.01
    np.testing.assert_array_equal(reconstruct_on("cuda", kspace, **settings).image, result.image)


def test_multi_contrast_volume_with_reference_and_asymmetric_echo_matches_cpu():
    profile = np.hanning(12)[1:-1, None, None]
    full = fft(ifft(simulate_head_scan((48, 56), 4).kspace)[:, None] * profile, (-3, -2, -1))
    kspace = np.stack([full, 0.5j * full]) * Pattern(2, 6 / 8).get_regular_lines(48)[:, None] * (np.arange(56) > 12)
    arguments = {"calibration": full[:, :, 12:36], "noise": simulate_head_scan((48, 56), 4).noise}
    images = [
        zsdugp.reconstruct(kspace, settings=zsdugp.Settings(device=device, preset="fast"), **arguments).image
        for device in ("cuda", "cpu")
    ]
    assert nrmse(*images) < 0.01


def test_single_coil_volume_with_spike_matches_cpu():
    kspace = add_noise(simulate_volume_kspace(), 0.1) * (np.arange(12) < 9)[:, None, None]
    kspace[2, 30, 8] += 50
    result = reconstruct_on("cuda", kspace[None, None], preset="fast")
    assert result.tuning["n_outliers"] == 1
    assert nrmse(result.image, reconstruct_on("cpu", kspace[None, None], preset="fast").image) < 0.01
    np.testing.assert_array_equal(reconstruct_on("cuda", kspace[None, None], preset="fast").image, result.image)


def test_result_is_on_the_device_of_the_input():
    kspace = make_slices(1)
    image = reconstruct_on("auto", torch.from_numpy(kspace).cuda()).image
    assert image.is_cuda
    np.testing.assert_array_equal(image.cpu().numpy(), reconstruct_on("cuda", kspace).image)


def test_out_of_memory_reduces_the_batch_size():
    kspace = make_slices(48, (128, 128))
    torch.cuda.reset_peak_memory_stats()
    whole = reconstruct_on("cuda", kspace, preset="fast")
    assert torch.cuda.max_memory_allocated() > 4e8
    with limit_memory(4e8):
        result = reconstruct_on("cuda", kspace, preset="fast")
    assert max(nrmse(one, other) for one, other in zip(result.image, whole.image, strict=True)) < 0.01


def test_full_gpu_falls_back_to_cpu_only_with_device_auto(caplog):
    kspace = make_slices(1, (192, 192))
    with limit_memory(0):
        result = reconstruct_on("auto", kspace, method="adaptive")
        with pytest.raises(zsdugp.DeviceError, match="too little free memory"):
            reconstruct_on("cuda", kspace, method="adaptive")
    assert result.device == "cpu"
    assert "the CPU takes over" in caplog.text
    assert nrmse(reconstruct_on("cuda", kspace, method="adaptive").image, result.image) < 0.01


def test_concurrent_threads_and_processes_give_unchanged_results():
    scans = [make_slices(slice_count) for slice_count in (1, 2, 3, 1, 2, 3)]
    local = [reconstruct_on("cuda", scan).image for scan in scans]
    program = "from tests.zsdugp.backend.test_cuda import *; "
    program += "print(abs(reconstruct_on('cuda', make_slices(1)).image).sum(dtype=float))"
    other = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True)
    with other, ThreadPoolExecutor(3) as threads:
        while other.poll() is None:
            for result, expected in zip(
                threads.map(lambda scan: reconstruct_on("cuda", scan), scans), local, strict=True
            ):
                np.testing.assert_array_equal(result.image, expected)
        assert float(other.stdout.read()) == pytest.approx(abs(local[0]).sum(dtype=float), rel=1e-4)


def test_memory_does_not_grow_from_scan_to_scan():
    reserved = []
    for _ in range(12):
        solve_slice(make_slices(1)[0, 0, :, 0], device="cuda")
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2]
