"""Each kind of sequence on an accelerator, against the CPU."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch

from gadget.config import ScanSettings
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from tests import multiband_scans, qalas_scans, scans
from tests.emulated_device import emulate_device, get_device
from tests.helpers import add_noise, make_acquisitions, nrmse, simulate_coil_volume, simulate_volume_kspace
from zsdugp.execution import LocalExecutor
from zsdugp.simulation.series import make_diffusion_table, simulate_diffusion, simulate_fmri


def make_slices(coil_count=6, counter="slice"):
    kspace = scans.KSPACE[:coil_count]
    acquisitions = [
        line
        for index in range(3)
        for line in scans.make_partial_fourier_scan(add_noise(kspace, 0.01, index), **{counter: index})
    ]
    return scans.make_scan_header(), acquisitions


def make_averages():
    lines = scans.PARTIAL_FOURIER_LINES
    repeats = [make_acquisitions(add_noise(scans.KSPACE[:1], 0.02, index), lines, average=index) for index in range(3)]
    return scans.make_scan_header(), [line for repeat in repeats for line in repeat]


def make_volume(kspace):
    is_acquired = (np.arange(kspace.shape[1]) < 0.8 * kspace.shape[1])[:, None] & kspace.any((0, 3))
    return scans.make_scan_header(kspace.shape[1:]), scans.make_volume_acquisitions(kspace, is_acquired)


def make_diffusion_scan():
    table = make_diffusion_table(6)
    series = simulate_diffusion((48, 48), 4, *table, 0)
    return simulate_series_scan(series.kspace, EpiProtocol(2, noise_std=series.get_noise_std(30)), table)


def make_long_series():
    series, _ = simulate_fmri((48, 48), 4, 12)
    return simulate_series_scan(series.kspace, EpiProtocol(noise_std=series.get_noise_std(50)))


def make_multiband_scan():
    stack = multiband_scans.simulate_stack(4)
    lines = multiband_scans.make_collapsed_lines(multiband_scans.collapse_stack(stack, (0, 0.5)), range(12, 48))
    return multiband_scans.make_multiband_header(2, 4), multiband_scans.make_references(stack) + lines


SCANS = {
    "slices": make_slices,
    "contrasts": lambda: make_slices(counter="contrast"),
    "single-coil-slices": lambda: make_slices(1),
    "single-coil-contrasts": lambda: make_slices(1, "contrast"),
    "single-coil-averages": make_averages,
    "single-coil-volume": lambda: make_volume(add_noise(simulate_volume_kspace(), 0.1)[None]),
    "volume": lambda: make_volume(simulate_coil_volume(10)[0]),
    "qalas": lambda: (qalas_scans.HEADER, qalas_scans.make_qalas_acquisitions()),
    "diffusion": make_diffusion_scan,
    "long-series": make_long_series,
    "multiband": make_multiband_scan,
}


@contextmanager
def use_cuda():
    yield torch.device("cuda")


@contextmanager
def use_emulated_device():
    # The dictionary matching selects its device by name, and the settings accept only real ones.
    with emulate_device(), patch("gadget.pipeline.solving.compute_qalas_maps", return_value=[]):
        yield get_device()


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize(
    "use_device",
    [pytest.param(use_cuda, marks=pytest.mark.cuda), pytest.param(use_emulated_device, marks=pytest.mark.emulated)],
)
def test_accelerator_images_match_those_of_the_cpu(name, use_device):
    def reconstruct_on(device):
        settings = ScanSettings(device="cuda" if device.type == "cuda" else "cpu")
        images = scans.run_pipeline(*SCANS[name](), settings, cluster=LocalExecutor(device))
        return np.array([image.data for image in images if "Quantitative" not in image.meta["DataRole"]])

    with use_device() as device:
        images = reconstruct_on(device)
    assert nrmse(images, reconstruct_on(torch.device("cpu"))) < 0.01


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["slices", "single-coil-contrasts", "multiband"])
def test_no_solver_or_training_step_reads_from_the_device(name):
    with emulate_device() as mode:
        list(scans.run_pipeline(*SCANS[name](), ScanSettings(device="cpu"), cluster=LocalExecutor(get_device())))
    callers = {function_name for stack in mode.host_reads for function_name in stack}
    assert "fit_weights" in callers  # it reads its decision, once
    assert not callers & {"run_cascades", "start_solve", "solve_cg", "draw_example", "step", "denoise_estimate"}
