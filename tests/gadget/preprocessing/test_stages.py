"""Each acquisition stage restores the samples of the equivalent standard scan, and leaves a standard scan unchanged."""

from pathlib import Path

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.preprocessing import chain
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sinks.hdf5 import write_scan
from tests.helpers import (
    VOLUME_AXES,
    add_noise,
    fft,
    ifft,
    make_acquisition,
    make_acquisitions,
    make_random_complex,
    nrmse,
    rss,
    simulate_volume_kspace,
)
from tests.scans import (
    CALIBRATION_ONLY,
    KSPACE,
    REVERSE,
    ZERO_FILL,
    enlarge_fov,
    make_scan_header,
    make_volume_acquisitions,
    reconstruct_images,
)

PHASE_CORRECTION = [ismrmrd.ACQ_IS_PHASECORR_DATA]
SURFACE_COIL = [ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA]
MIRRORED_KSPACE = np.roll(KSPACE[..., ::-1], 1, -1)


def stack_samples(acquisitions):
    """Return (coil, line, x)."""
    return np.stack([acquisition.data for acquisition in acquisitions], 1)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def add_echo_error(kspace, phase_rad, delay_samples):
    ramp = np.exp(1j * (phase_rad + 2 * np.pi * delay_samples * np.fft.fftfreq(kspace.shape[-1])))
    return np.fft.fft(np.fft.ifft(kspace) * ramp)


@pytest.mark.parametrize("coil_count", [1, 6])
@pytest.mark.parametrize("first_sample", [0, 30])
def test_phase_correction_removes_phase_and_delay_of_each_slice_and_echo(coil_count, first_sample):
    kspace, acquisitions = enlarge_fov(KSPACE[:coil_count], (64, 112)), []
    errors = {0: [(0, 0), (0.5, 0.3), (-2.5, -1.7), (3, 2.2)], 1: [(0, 0), (-1, 0), (0, 0.6), (0, 0)]}
    for flags in (PHASE_CORRECTION, []):
        for slice_index, line in np.ndindex(2, 4 if flags else 64):
            samples = add_echo_error(kspace[:, 32 if flags else line], *errors[slice_index][line % 4])
            samples = (0.8 ** (line % 4) if flags else 1) * samples[:, first_sample:]
            fields = {"segment": line % 4, "slice": slice_index, "center_sample": 56 - first_sample}
            acquisitions.append(make_acquisition(samples, 32 if flags else line, flags, **fields))
    original = stack_samples(acquisitions)

    corrected = stack_samples(preprocess_acquisitions(make_scan_header((64, 112)), acquisitions, ZERO_FILL)[8:])

    expected = np.tile(kspace[..., first_sample:], (1, 2, 1))
    assert compute_relative_error(corrected, expected) < (0.04 if first_sample else 0.02)
    np.testing.assert_array_equal(stack_samples(acquisitions), original)


def test_phase_correction_ignores_echoes_without_signal():
    echoes = [make_random_complex(6, 56, seed=echo) for echo in range(4)]
    train = [make_acquisition(samples, 32, PHASE_CORRECTION, segment=echo) for echo, samples in enumerate(echoes)]
    lines = [make_acquisition(KSPACE[:, line], line, segment=line % 4) for line in range(64)]
    processed = preprocess_acquisitions(make_scan_header(), train + lines, ZERO_FILL)
    np.testing.assert_array_equal(stack_samples(processed[4:]), KSPACE)


@pytest.mark.parametrize("flagged_lines", [range(26, 38), range(64)])
def test_raw_data_correction_lines_are_image_data_and_prescan_lines_are_not(flagged_lines):
    prescan = make_acquisitions(KSPACE[:2, :, 12:44], flags=SURFACE_COIL)
    lines = [make_acquisition(KSPACE[:, line], line, SURFACE_COIL * (line in flagged_lines)) for line in range(64)]
    expected = reconstruct_images(make_scan_header(vendor="SIEMENS"), make_acquisitions(KSPACE), ZERO_FILL)
    actual = reconstruct_images(make_scan_header(vendor="SIEMENS"), prescan + lines, ZERO_FILL)
    np.testing.assert_array_equal(actual, expected)


def test_prescan_with_size_of_image_lines_stays_flagged():
    acquisitions = make_acquisitions(2 * KSPACE, flags=SURFACE_COIL) + make_acquisitions(KSPACE)
    processed = preprocess_acquisitions(make_scan_header(vendor="SIEMENS"), acquisitions, ZERO_FILL)
    assert [line.flags for line in processed] == [line.flags for line in acquisitions]


def test_raw_data_correction_lines_with_lower_gain_are_rejected():
    lines = make_acquisitions(KSPACE, [*range(26), *range(38, 64)])
    lines += make_acquisitions(KSPACE / 8.7, range(26, 38), flags=SURFACE_COIL)
    with pytest.raises(zsdugp.InputError, match="gain factors"):
        reconstruct_images(make_scan_header(vendor="SIEMENS"), lines, ZERO_FILL)


@pytest.mark.parametrize("coil_count", [1, 6])
@pytest.mark.parametrize(
    ("vendor", "is_bipolar", "read_dir", "flags"),
    [
        ("Philips", True, (1, 0, 0), []),
        ("Philips", False, (1, 0, 0), []),
        ("GE MEDICAL SYSTEMS", True, (1, 0, 0), []),
        ("Bruker", False, (-1, 0, 0), []),
        ("", True, (-1, 0, 0), []),
        ("", True, (-1, 0, 0), REVERSE),
    ],
)
def test_all_echoes_have_orientation_of_first(coil_count, vendor, is_bipolar, read_dir, flags, caplog):
    acquisitions = []
    for line, echo in np.ndindex(64, 4):
        samples = 0.8**echo * (MIRRORED_KSPACE if is_bipolar and echo % 2 else KSPACE)[:coil_count, line]
        fields = {"read_dir": read_dir, "flags": flags} if echo % 2 else {}
        acquisitions.append(make_acquisition(samples, line, contrast=echo, **fields))

    for echo, image in enumerate(reconstruct_images(make_scan_header(vendor=vendor), acquisitions, ZERO_FILL)):
        assert nrmse(abs(image[0]), 0.8**echo * rss(KSPACE[:coil_count])) < 0.03
    assert ("lacks ACQ_IS_REVERSE" in caplog.text) == (is_bipolar and read_dir[0] > 0)


@pytest.mark.parametrize("axes", [(), (0,), (1,), (0, 1)])
def test_sign_alternation_is_removed(axes):
    kspace = add_noise(enlarge_fov(simulate_volume_kspace()[None], (12, 56, 36)), 0.05)
    signs = (-1) ** np.indices((12, 56))[list(axes)].sum(0)
    lines = make_volume_acquisitions(kspace * signs[..., None], np.arange(56) > 14)
    processed = preprocess_acquisitions(make_scan_header((12, 56, 36), vendor="GE MEDICAL SYSTEMS"), lines, ZERO_FILL)
    np.testing.assert_array_equal(stack_samples(processed), kspace[:, :, 15:].reshape(1, -1, 36))


@pytest.mark.parametrize("sign", [1, 0, -1])
@pytest.mark.parametrize("offset_voxels", [(0, 10), (3, -7)])
def test_bruker_volume_is_centred_on_position(sign, offset_voxels, caplog):
    expected = ifft(simulate_volume_kspace(), VOLUME_AXES)
    kspace = fft(np.roll(expected, np.multiply(sign, offset_voxels), (0, 1)), VOLUME_AXES)
    lines = make_volume_acquisitions(kspace[None], position=(5, *offset_voxels[::-1]))
    (image,) = reconstruct_images(make_scan_header((12, 40, 36), vendor="Bruker"), lines, ZERO_FILL)
    assert nrmse(abs(image), abs(expected)) < 1e-4
    assert ("FOV offset" in caplog.text) == bool(sign)


@pytest.mark.parametrize("is_multiband", [False, True])
def test_multiband_scan_is_distinguished_from_truncated_scan(is_multiband):
    kspaces = [np.roll(KSPACE, index, 0) for index in range(4)]
    acquisitions = []
    for index, kspace in enumerate(kspaces):
        acquisitions += make_acquisitions(kspace, range(20, 44), flags=CALIBRATION_ONLY, slice=index)
    for index in range(2):
        acquisitions += make_acquisitions(kspaces[index] + is_multiband * kspaces[index + 2], slice=index)
    if is_multiband:
        with pytest.raises(zsdugp.InputError, match="multiband"):
            reconstruct_images(make_scan_header(mode="separate"), acquisitions, ZERO_FILL)
    else:
        assert len(reconstruct_images(make_scan_header(mode="separate"), acquisitions, ZERO_FILL)) == 2


@pytest.mark.parametrize("counter", ["repetition", "contrast"])
@pytest.mark.parametrize("count", [2, 3])
def test_missing_repetitions_or_contrasts_give_warning(counter, count, caplog):
    limit = f"<encodingLimits><{counter}><minimum>0</minimum><maximum>2</maximum></{counter}>"
    lines = [line for index in range(count) for line in make_acquisitions(KSPACE, **{counter: index})]
    preprocess_acquisitions(make_scan_header(replace=("<encodingLimits>", limit)), lines, ZERO_FILL)
    expected = [f"the scan has 2 of its header's 3 {counter}s, so it may be truncated"]
    assert caplog.messages == expected[: 3 - count]


@pytest.mark.parametrize("vendor", ["", "SIEMENS", "Philips", "Bruker"])
def test_standard_scan_passes_without_buffering(vendor):
    lines = make_acquisitions(KSPACE)
    source = iter(lines)
    assert next(iter(preprocess_acquisitions(make_scan_header(vendor=vendor), source, ZERO_FILL))) is lines[0]
    assert next(source) is lines[1]


@pytest.mark.parametrize("command", [("inspect",), ("recon", "-o", "out.h5", "--method", "zero-fill")])
def test_registered_stage_receives_settings_of_command(cli, monkeypatch, command):
    def record_settings(header, acquisitions, settings):
        centre_lines.append(settings.centre_line)
        yield from acquisitions

    centre_lines = []
    monkeypatch.setattr(chain, "STAGES", (*chain.STAGES, record_settings))
    write_scan(Path("scan.h5"), make_scan_header(), make_acquisitions(KSPACE))
    assert cli(*command, "scan.h5", "--centre-line", 32)[0] == 0
    assert centre_lines == [32]
