"""Long series and diffusion scans, from raw EPI to images."""

import gc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from gadget.assembly.frames import Frame
from gadget.config import ScanSettings
from gadget.pipeline import diffusion_blocks
from gadget.sinks.acquisition_attributes import EFFECTIVE_ECHO_SPACING
from gadget.sources.simulated_epi import EpiProtocol
from gadget.sources.simulated_series import simulate_series_scan
from tests import multiband_scans as multiband
from tests.helpers import fft, ifft
from tests.scans import run_pipeline
from zsdugp.errors import InputError
from zsdugp.execution import batch
from zsdugp.simulation import series as simulation
from zsdugp.simulation.head import Tissue
from zsdugp.simulation.scanner import simulate_coil_maps

SHAPE, COIL_COUNT = (48, 40), 4
SETTINGS = ScanSettings(preset="fast", ghost_refinement=False)
FMRI, IS_ACTIVE = simulation.simulate_fmri(SHAPE, COIL_COUNT, 10)
TABLE = simulation.make_diffusion_table(3)
DIFFUSION = simulation.simulate_diffusion(SHAPE, COIL_COUNT, *TABLE)


def make_scan(series, snr, table=None, acceleration=1):
    protocol = EpiProtocol(acceleration, noise_std=series.get_noise_std(snr))
    header_xml, readouts = simulate_series_scan(series.kspace, protocol, table)
    return header_xml, list(readouts)


def reconstruct_volumes(scan, **changes):
    return np.stack([image.data[0, 0] for image in run_pipeline(*scan, SETTINGS.replace(**changes))])


def compute_errors(images, truth, mask):
    return np.linalg.norm((images - truth)[:, mask], axis=1) / np.linalg.norm(truth[:, mask], axis=1)


@cache
def reconstruct_resting_series(method):
    resting, _ = simulation.simulate_fmri(SHAPE, COIL_COUNT, 10, activation=0)
    return reconstruct_volumes(make_scan(resting, 50), method=method)


@pytest.fixture
def calibrations(monkeypatch):
    calls, calibrate_batch = [], batch.calibrate_batch
    monkeypatch.setattr(batch, "calibrate_batch", lambda *args: calls.append(args) or calibrate_batch(*args))
    return calls


def test_activation_keeps_its_amplitude_and_timing_with_one_calibration(calibrations):
    images = reconstruct_volumes(make_scan(FMRI, 50))
    assert len(calibrations) == 1
    region, is_on = IS_ACTIVE.any(0), IS_ACTIVE.any((1, 2))
    response = (images - reconstruct_resting_series("zsdugp"))[:, region].mean(1) / FMRI.truth[0, region].mean() / 0.02
    assert response[is_on].mean() > 0.9
    assert abs(response[~is_on]).max() < 0.01


def test_temporal_noise_is_below_that_of_pocs():
    noise, pocs_noise = (reconstruct_resting_series(name).std(0)[FMRI.brain_mask].mean() for name in ("zsdugp", "pocs"))
    assert 1.5 * noise < pocs_noise


@pytest.mark.parametrize(("shift", "calibration_count"), [(0.2, 1), (4, 2)])
def test_moved_object_is_reconstructed_at_its_new_position(shift, calibration_count, calibrations):
    maps = simulate_coil_maps(SHAPE, COIL_COUNT)
    still = (ifft(FMRI.kspace[0]) * maps.conj()).sum(0)
    ramps = np.exp(-2j * np.pi * shift * np.outer(np.arange(10) >= 5, np.fft.fftfreq(SHAPE[0])))[..., None]
    coil_images = np.fft.ifft2(np.fft.fft2(still) * ramps)[:, None] * maps
    moving = replace(FMRI, kspace=fft(coil_images), truth=np.linalg.norm(coil_images, axis=1))
    errors = compute_errors(
        reconstruct_volumes(make_scan(moving, 100, acceleration=2)), moving.truth, np.ones(SHAPE, bool)
    )
    assert len(calibrations) == calibration_count
    assert errors[5:].max() < 1.5 * errors[:5].max() < 0.1


def test_series_does_not_depend_on_streaming():
    scan = make_scan(FMRI, 50)
    np.testing.assert_array_equal(reconstruct_volumes(scan), reconstruct_volumes(scan, streaming=False))


def test_diffusion_volumes_share_one_calibration_and_have_less_error_than_pocs(calibrations):
    scan = make_scan(DIFFUSION, 15, TABLE)
    images = list(run_pipeline(*scan, SETTINGS))
    assert len(calibrations) == 1
    assert {image.meta[EFFECTIVE_ECHO_SPACING] for image in images} == {"0.64"}
    volumes, mask = np.stack([image.data[0, 0] for image in images]), DIFFUSION.brain_mask
    errors = compute_errors(volumes, DIFFUSION.truth, mask)
    assert (errors < 0.8 * compute_errors(reconstruct_volumes(scan, method="pocs"), DIFFUSION.truth, mask))[1:].all()
    np.testing.assert_allclose(volumes[:, mask].mean(1), DIFFUSION.truth[:, mask].mean(1), rtol=0.05)


def test_independent_volumes_are_each_calibrated(calibrations):
    reconstruct_volumes(make_scan(DIFFUSION, 15, TABLE), independent_volumes=True)
    assert len(calibrations) == 4


def test_shifted_echoes_keep_their_signal_and_t2_weighting(monkeypatch):
    still = replace(simulation.CONSTANTS, echo_shift=0, smooth_phase=0, pulsation_phase=0, line_decay=0)
    monkeypatch.setattr(simulation, "CONSTANTS", still)
    table = np.array([0, 1000, 1000, 1000]), np.eye(3)[[0, 0, 0, 0]]
    series = simulation.simulate_diffusion(SHAPE, COIL_COUNT, *table)
    shifted = np.stack([np.roll(each, shift, 1) for each, shift in zip(series.kspace, (0, 0, 7, -7), strict=True)])
    decay = np.exp(-0.015 * (np.arange(SHAPE[0]) - SHAPE[0] // 2))[:, None]  # 11% over 7 lines
    images = reconstruct_volumes(make_scan(replace(series, kspace=shifted * decay), 50, table))
    assert compute_errors(images[2:], images[1:2], series.brain_mask).max() < 0.08
    np.testing.assert_allclose(images[2:, series.brain_mask].mean(1), images[1, series.brain_mask].mean(), rtol=0.04)


def test_averages_neither_cancel_nor_keep_the_noise_floor():
    b_values, directions = np.array([0, *[2500] * 6]), np.eye(3)[[0] * 7]
    series = simulation.simulate_diffusion(SHAPE, COIL_COUNT, b_values, directions)
    _, readouts = make_scan(series, 15)
    header_xml, _ = make_scan(replace(series, kspace=series.kspace[:2]), 15, (b_values[:2], directions[:2]))
    for readout in readouts:
        if repetition := readout.idx.repetition:
            readout.idx.repetition, readout.idx.average = 1, readout.idx.average + repetition - 1
    header_xml = header_xml.replace(b"</encodingLimits>", b"<average><maximum>5</maximum></average></encodingLimits>")
    _, image = reconstruct_volumes((header_xml, readouts))
    is_white, is_air = series.tissue == Tissue.WHITE, series.tissue == Tissue.AIR
    assert image[is_white].mean() == pytest.approx(series.truth[1, is_white].mean(), rel=0.06)
    assert image[is_air].mean() < 0.2 * series.get_noise_std(15)  # a mean of magnitudes has 0.77


def test_diffusion_blocks_are_released_during_the_scan_and_after_an_error(monkeypatch):
    monkeypatch.setattr(diffusion_blocks, "_BLOCK_VOLUME_COUNT", 2)
    monkeypatch.setattr(diffusion_blocks, "_MIN_LAST_VOLUME_COUNT", 1)
    header_xml, readouts = make_scan(DIFFUSION, 15, TABLE)

    def read_truncated_scan():
        yield from readouts
        raise InputError("truncated")

    images = []
    with pytest.raises(InputError, match="truncated"):
        images.extend(run_pipeline(header_xml, read_truncated_scan(), SETTINGS))
    assert [image.repetition for image in images][:3] == [0, 1, 2]
    assert '"n_joined": 2' in images[0].meta["zsdugp_tuning"]


@pytest.mark.parametrize("is_diffusion", [False, True])
def test_multiband_series_reuses_its_calibration(is_diffusion, monkeypatch):
    stack, calls, calibrate = multiband.simulate_stack(2), [], batch.calibrate_multiband
    monkeypatch.setattr(batch, "calibrate_multiband", lambda *args: calls.append(args) or calibrate(*args))
    limits = b"<repetition><maximum>9</maximum></repetition></encodingLimits>"
    weightings = b"<sequenceParameters>" + b"<diffusion><bvalue>0</bvalue></diffusion>" * 2 + b"</sequenceParameters>"
    header_xml = multiband.make_multiband_header(2, 2).replace(b"</encodingLimits>", limits)
    header_xml = header_xml.replace(b"</encoding>", b"</encoding>" + weightings * is_diffusion)
    readouts, collapsed = multiband.make_references(stack), multiband.collapse_stack(stack, [0, 0.5])
    for repetition in range(2):
        lines = range(12, multiband.SHAPE[0])
        readouts += multiband.make_collapsed_lines(collapsed * np.exp(0.3j * repetition), lines, repetition=repetition)
    images, truth = reconstruct_volumes((header_xml, readouts)), np.tile(np.linalg.norm(ifft(stack), axis=1), (2, 1, 1))
    assert len(calls) == 1
    assert compute_errors(images, truth, np.ones(multiband.SHAPE, bool)).max() < 0.08


def test_solved_volumes_are_released_without_the_garbage_collector():
    """The commands rarely run it, so a reference cycle would hold hundreds of repetitions."""

    def count_frames():
        return sum(type(each) is Frame for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        initial_count = count_frames()
        reconstruct_volumes(make_scan(FMRI, 50))
        assert count_frames() - initial_count < 5
    finally:
        gc.enable()
