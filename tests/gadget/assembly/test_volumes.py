"""3D scans, from acquisitions to images."""

import tracemalloc

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.assembly.assembler import assemble_frame
from gadget.assembly.sorting import sort_frames
from gadget.config import ScanSettings
from gadget.mrd.builders import make_header
from gadget.mrd.header import parse_header
from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, nrmse, simulate_volume_kspace
from tests.scans import (
    ADAPTIVE,
    SENSE,
    ZERO_FILL,
    assert_images_close,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
    reconstruct_single_image,
)
from zsdugp.simulation.scanner import simulate_coil_maps

GRID_SHAPE = (20, 32, 16)
Z, Y = np.indices(GRID_SHAPE[:2])
COIL_IMAGES = ifft(simulate_volume_kspace(GRID_SHAPE), VOLUME_AXES) * simulate_coil_maps(GRID_SHAPE[:2], 8)[..., None]
ACS_MASK = (abs(Z - 9.5) < 6) & (abs(Y - 15.5) < 7)
PATTERNS = {
    "CAIPI": ((Y % 2 == 0) & ((Z + Y // 2) % 2 == 0)) | ACS_MASK,
    "elliptical": (np.hypot((Z - 10) / 10.5, (Y - 16) / 16.5) < 1) & (Z < 16),
    "partial y and z": ((Y % 2 == 0) | ACS_MASK) & (Z < 16) & (Y > 7),
}


def test_volume_gives_one_image_with_geometry_and_preview():
    kspace, previews = simulate_volume_kspace(), []
    header = make_header(kspace.shape, (60, 80, 72))
    image = reconstruct_single_image(
        header, make_volume_acquisitions(kspace[None], position=(1, 2, 3)), send_preview=previews.append
    )
    np.testing.assert_allclose(image.data[0], ifft(kspace, VOLUME_AXES), atol=1e-5)
    assert (image.field_of_view[:], image.position[:]) == ([72, 80, 60], [1, 2, 3])
    assert [preview.data.shape for preview in previews] == [(1, 12, 40, 36)]


def test_siemens_volume_is_centred_cropped_and_flipped():
    kspace = simulate_volume_kspace()
    header = make_header(kspace.shape, (60, 80, 72)).replace(b"<center>6</center>", b"<center>3</center>")
    encoded, recon = header.split(b"<reconSpace>")
    header = encoded + b"<reconSpace>" + recon.replace(b"<z>12</z>", b"<z>8</z>").replace(b"<z>60</z>", b"<z>40</z>")
    header = header.replace(b"<relativeRec", b"<systemVendor>SIEMENS</systemVendor><relativeRec")
    expected = np.roll(np.flip(ifft(kspace * (np.arange(12) >= 3)[:, None, None], VOLUME_AXES)), 1, VOLUME_AXES)[2:10]
    image = reconstruct_single_image(header, make_volume_acquisitions(kspace[None, 3:]))
    np.testing.assert_allclose(image.data[0], expected, atol=1e-5)


@pytest.mark.parametrize("is_separate", [False, True])
def test_accelerated_multi_coil_volume_matches_ground_truth(is_separate):
    truth = ifft(simulate_volume_kspace(), VOLUME_AXES)
    coil_images = truth * simulate_coil_maps((40, 36), 6)[:, None]
    kspace, (z, y) = add_noise(fft(coil_images, VOLUME_AXES), 0.01), np.indices((12, 40))
    central, header = (abs(z - 5.5) < 4) & (abs(y - 19.5) < 8), make_header((12, 40, 36), (12, 40, 36))
    lines = make_volume_acquisitions(kspace, ((y % 2 == 0) | (central & (not is_separate))) & (z < 10))
    if is_separate:  # and numbered from zero
        lines += make_volume_acquisitions(kspace[:, 2:10, 12:28], flags=[ismrmrd.ACQ_IS_PARALLEL_CALIBRATION])
        header = header.replace(b"embedded", b"separate")
    image = reconstruct_single_image(header, lines, ADAPTIVE)
    assert nrmse(abs(image.data[0]), np.linalg.norm(coil_images, axis=0)) < 0.09


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("skipped_count", [0, 4])
def test_batched_volume_matches_whole_volume(name, skipped_count):
    kspace, truth = add_noise(fft(COIL_IMAGES, VOLUME_AXES), 0.01), np.linalg.norm(COIL_IMAGES, axis=0)
    lines = make_volume_acquisitions(kspace[..., skipped_count:], PATTERNS[name], center_sample=8 - skipped_count)
    xml, settings = make_scan_header(GRID_SHAPE), ScanSettings.from_settings(ADAPTIVE)
    (whole,) = reconstruct_images(xml, lines, settings.replace(volume_memory_gb=2))
    (batched,) = reconstruct_images(xml, lines, settings.replace(volume_memory_gb=0.001))
    (zero_filled,) = reconstruct_images(xml, lines, ZERO_FILL)
    assert nrmse(abs(whole), truth) < 0.9 * nrmse(abs(zero_filled), truth)
    assert nrmse(batched, whole) < 0.02


def test_batched_volume_matches_whole_volume_with_network():
    kspace = add_noise(fft(COIL_IMAGES, VOLUME_AXES), 0.01)[..., 4:12]
    xml, lines = make_scan_header((20, 32, 8)), make_volume_acquisitions(kspace, PATTERNS["partial y and z"])
    whole = reconstruct_images(xml, lines, ScanSettings(preset="fast", volume_memory_gb=2))
    batched = reconstruct_images(xml, lines, ScanSettings(preset="fast", volume_memory_gb=0.001))
    assert nrmse(batched, whole) < 0.02


def test_unstated_partial_fourier_along_z_is_detected(caplog):
    xml = make_scan_header(GRID_SHAPE, vendor="Philips", replace=("<center>10</center>", "<center>7</center>"))
    reconstruct_images(xml, make_volume_acquisitions(fft(COIL_IMAGES, VOLUME_AXES)[:, 6:]), ZERO_FILL)
    assert "partition 7, but the echo puts it at 4" in caplog.text


def test_time_average_ignores_zero_filled_partitions():
    kspace, lines = add_noise(fft(COIL_IMAGES, VOLUME_AXES), 0.01), []
    for repetition in (0, 1):
        lines += make_volume_acquisitions(kspace * (repetition == Z % 2)[..., None], repetition=repetition)
    images = reconstruct_images(make_scan_header(GRID_SHAPE), lines, SENSE)
    assert nrmse(abs(images[1]), np.linalg.norm(COIL_IMAGES, axis=0)) < 0.06


def test_volume_is_interpolated_along_every_axis():
    lines = make_volume_acquisitions(add_noise(fft(COIL_IMAGES, VOLUME_AXES), 0.01))
    (image,) = reconstruct_images(make_scan_header(GRID_SHAPE, recon=(40, 64, 32), recon_fov=GRID_SHAPE), lines, SENSE)
    assert_images_close(abs(image[::2, ::2, ::2]) * 8**0.5, np.linalg.norm(COIL_IMAGES, axis=0), 0.03)


def test_only_acquired_lines_are_allocated():
    """Reported in gadgetron#808."""
    header, line = parse_header(make_scan_header((512, 512, 512))), np.ones((32, 1, 1, 512))
    lines = make_volume_acquisitions(np.broadcast_to(line, (32, 512, 512, 512)), np.pad(np.ones((8, 8), bool), 252))
    tracemalloc.start()
    assembled = assemble_frame(sort_frames(header, lines)[0], header, zsdugp.Settings())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert assembled.lines.samples.shape == (64, 32, 512)
    assert peak < 1e8
