import re

import ismrmrd
import numpy as np
import pytest

import zsdugp
from gadget.config import ScanSettings
from gadget.mrd.readouts import is_calibration, is_noise
from gadget.preprocessing.acquisitions import copy_readout, is_image_line
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.preprocessing.epi import ghosts
from gadget.preprocessing.epi.refinement import fit_residual_phase, remove_residual_phase
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions, simulate_epi_header
from tests.epi_scans import EPI_KSPACE, EPI_NOISE_STD, make_epi_scan
from tests.helpers import add_noise, fft, ifft, make_acquisition, make_random_complex, nrmse, rss
from tests.scans import SENSE, ZERO_FILL, reconstruct_images, reconstruct_magnitude, run_pipeline

UNREFINED = ScanSettings(ghost_refinement=False)
NAVIGATOR, REVERSE = ismrmrd.ACQ_IS_PHASECORR_DATA, ismrmrd.ACQ_IS_REVERSE


def compute_line_error(header, acquisitions, settings=ZERO_FILL, kspace=EPI_KSPACE):
    """Return the NRMSE of the last image's corrected lines against `kspace`, after removing a constant phase."""
    readouts = list(filter(is_image_line, preprocess_acquisitions(header, acquisitions, settings)))
    readouts = [readout for readout in readouts if readout.idx.repetition == readouts[-1].idx.repetition]
    actual = np.stack([readout.data for readout in readouts], 1)
    expected = kspace[:, [readout.idx.kspace_encode_step_1 for readout in readouts]]
    actual = actual * np.exp(-1j * np.angle(np.vdot(expected, actual)))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def set_parameters(header, **values):
    for name, value in values.items():
        header, count = re.subn(rf"(<name>{name}</name><value>)[^<]*".encode(), rf"\g<1>{value}".encode(), header)
        assert count == 1
    return header


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"ramp_us": 0, "delay_us": 0},
        {"ramp_us": 160, "flat_top_us": 240, "offset_mm": -35},
        {"odd_even_phase": (-2.5, 25)},  # wraps four times across the FOV
        {"drift_hz": 15},
        {"drift_hz": -15, "acceleration": 2},
        {"kspace": EPI_KSPACE[:1, :63, 1:]},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_corrected_lines_equal_cartesian_lines(fields):
    assert compute_line_error(*make_epi_scan(3, **fields), kspace=fields.get("kspace", EPI_KSPACE)) < 1e-3


def test_off_centre_phase_follows_the_vendors_sign():
    kspace = EPI_KSPACE[..., 1:]  # an odd width, whose pixel positions are symmetric
    header, acquisitions = make_epi_scan(kspace=kspace, offset_mm=30)
    conjugates = [copy_readout(readout, readout.data.conj()) for readout in acquisitions]
    siemens_header = header.replace(b"<relativeRec", b"<systemVendor>SIEMENS</systemVendor><relativeRec")
    assert compute_line_error(siemens_header, conjugates, kspace=kspace.conj()) < 1e-3
    assert compute_line_error(header, conjugates, kspace=kspace.conj()) > 0.03


@pytest.mark.parametrize("fields", [{"gradient_delay_us": 1.5}, {"odd_even_phase": (0.5, 3, 1.5, 2)}])
def test_navigators_correct_errors_beyond_a_linear_phase(fields, monkeypatch):
    scan = make_epi_scan(**fields)
    error = compute_line_error(*scan, UNREFINED)
    monkeypatch.setattr(ghosts, "fit_readout_error", lambda *_: None)
    assert error < 0.5 * compute_line_error(*scan, UNREFINED)


def test_default_parameter_map_gives_the_same_pixels():
    header, acquisitions = make_epi_scan()
    oversampled = header.replace(b">epi<", b">cartesian<").replace(b"<x>56<", b"<x>112<", 1)
    oversampled = oversampled.replace(b"<x>112.0<", b"<x>224.0<", 1)
    expected = reconstruct_images(header, acquisitions, ZERO_FILL)
    np.testing.assert_array_equal(reconstruct_images(oversampled, acquisitions, ZERO_FILL), expected)


def test_noise_level_accounts_for_regridding():
    header, acquisitions = make_epi_scan(kspace=0 * EPI_KSPACE, noise_std=1, ramp_us=160, flat_top_us=240)
    processed = preprocess_acquisitions(header, acquisitions, ZERO_FILL)
    noise, lines = list(filter(is_noise, processed)), list(filter(is_image_line, processed))
    predicted = np.var([scan.data for scan in noise]) * noise[0].sample_time_us / lines[0].sample_time_us
    assert np.var([line.data for line in lines]) == pytest.approx(predicted, rel=0.03)


def test_reference_train_serves_all_repetitions():
    header, acquisitions = make_epi_scan(2)
    navigators = [readout for readout in acquisitions if readout.is_flag_set(NAVIGATOR)][:2]
    # An off-resonance of 0.3 rad per echo must not enter the odd/even phase.
    train = [copy_readout(navigators[echo % 2], navigators[echo % 2].data * np.exp(0.3j * echo)) for echo in range(48)]
    assert compute_line_error(header, [*train, *filter(is_image_line, acquisitions)], UNREFINED) < 1e-3


def test_pulseq_navigator_flag_and_flipped_readouts_are_accepted():
    header, acquisitions = make_epi_scan(offset_mm=20)
    for readout in acquisitions:
        if readout.is_flag_set(REVERSE):
            readout.data[:] = readout.data[:, ::-1]
        if readout.is_flag_set(NAVIGATOR):
            readout.clear_flag(NAVIGATOR)
            readout.set_flag(ismrmrd.ACQ_IS_NAVIGATION_DATA)
    assert compute_line_error(header, acquisitions) < 1e-3


@pytest.mark.parametrize(("acceleration", "coil_count"), [(1, 1), (1, 6), (2, 6)])
def test_refinement_removes_the_phase_that_navigators_miss(acceleration, coil_count):
    kspace = EPI_KSPACE[:coil_count]
    scan = make_epi_scan(2, kspace=kspace, acceleration=acceleration, residual_phase=(0.2, 0.6, 1.0))
    assert compute_line_error(*scan, kspace=kspace) < 0.25 * compute_line_error(*scan, UNREFINED, kspace)


def test_refinement_removes_a_phase_along_y():
    y, x = np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 56), indexing="ij")
    even, odd = (fft(ifft(EPI_KSPACE) * np.exp(0.5j * sign * (0.4 * y + 0.2 * x * y)), (-2,)) for sign in (1, -1))
    expected = ifft(EPI_KSPACE, (-1,)).swapaxes(0, 1)
    ghosted = np.where(np.arange(64)[:, None] % 2, odd, even).swapaxes(0, 1)
    corrected = remove_residual_phase(ghosted, fit_residual_phase(ghosted, None, is_aliased=False))
    assert np.linalg.norm(corrected - expected) < 0.15 * np.linalg.norm(ghosted - expected)


@pytest.mark.parametrize("coil_count", [1, 2, 6])
@pytest.mark.parametrize("acceleration", [1, 2, 3])
def test_refinement_leaves_ghost_free_data_unchanged(acceleration, coil_count):
    head = ifft(add_noise(EPI_KSPACE, EPI_NOISE_STD), (-1,))
    filled_fov = fft(1 + 0.2 * make_random_complex(6, 64, 56), (-2,))
    for projections in (head, filled_fov):
        train = projections[:coil_count, 8::acceleration].swapaxes(0, 1)
        assert fit_residual_phase(train, None, is_aliased=acceleration > 1) is None


def test_each_diffusion_shot_is_refined():
    weightings = "".join(f"<diffusion><bvalue>{b_value}</bvalue></diffusion>" for b_value in (0, 1000))
    header = simulate_epi_header((2, 1, *EPI_KSPACE.shape), EpiProtocol(), weightings)
    weighted = list(simulate_epi_acquisitions(EPI_KSPACE[None, None] / 2, EpiProtocol(residual_phase=(0.3, 0.5))))
    for readout in weighted:
        readout.idx.repetition = 1
    assert compute_line_error(header, make_epi_scan()[1] + weighted, kspace=EPI_KSPACE / 2) < 0.02


@pytest.mark.parametrize("reference", ["epi", "segmented", "gre", "gre in encoding 1"])
def test_reference_unfolds_an_accelerated_scan(reference):
    header, acquisitions = make_epi_scan(
        acceleration=2, acquired_fraction=1, reference=reference.split()[0], noise_std=EPI_NOISE_STD, offset_mm=20
    )
    if reference == "gre in encoding 1":
        encoding = re.search(rb"<encoding>.*</encoding>", header, re.DOTALL)[0]
        second = re.sub(rb"epi</trajectory>.*</trajectoryDescription>", b"cartesian</trajectory>", encoding)
        second = second.replace(b"<x>56<", b"<x>112<", 1).replace(b"<x>112.0<", b"<x>224.0<", 1)
        header = header.replace(encoding, encoding + second)
        for readout in filter(is_calibration, acquisitions):
            readout.encoding_space_ref = 1
    assert nrmse(reconstruct_magnitude(header, acquisitions, settings=SENSE), rss(EPI_KSPACE)) < 0.025


def test_embedded_acs_lines_belong_to_their_train():
    header, acquisitions = make_epi_scan(residual_phase=(0.3,))
    lines = list(filter(is_image_line, acquisitions))
    for readout in lines[:24:2]:
        readout.set_flag(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION)
    assert compute_line_error(header, acquisitions) < 0.01
    assert {line.idx.segment for line in preprocess_acquisitions(header, acquisitions, ZERO_FILL)} == {0}


def test_segment_counts_shots_and_their_phases_are_aligned():
    header, acquisitions = make_epi_scan(shot_count=2, acquired_fraction=1, noise_std=EPI_NOISE_STD)
    for readout in filter(is_image_line, acquisitions):
        readout.data[:] *= np.exp(0.8j * (readout.idx.kspace_encode_step_1 % 2))
    lines = filter(is_image_line, preprocess_acquisitions(header, acquisitions, SENSE))
    assert [line.idx.segment for line in lines] == [0] * 32 + [1] * 32
    assert nrmse(reconstruct_magnitude(header, acquisitions, settings=SENSE), rss(EPI_KSPACE)) < 0.025


@pytest.mark.parametrize("is_projected", [False, True], ids=["behind FFTX", "behind EPICorr"])
def test_readouts_corrected_upstream_are_not_corrected_again(is_projected):
    header, acquisitions = make_epi_scan(acceleration=2, noise_std=EPI_NOISE_STD)
    corrected = preprocess_acquisitions(header, [line for line in acquisitions if not is_noise(line)], SENSE)
    expected = reconstruct_magnitude(header, corrected, settings=SENSE)
    assert nrmse(expected, rss(EPI_KSPACE)) < 0.1
    for echo, readout in enumerate(corrected):
        readout.idx.segment = echo % 2
        readout.data[:] = ifft(readout.data, (-1,)) if is_projected else readout.data
    assert nrmse(reconstruct_magnitude(header, corrected, settings=SENSE), expected) < 1e-3


def test_projections_that_are_not_yet_corrected_are_refused():
    header, acquisitions = make_epi_scan(ramp_us=0, delay_us=0)
    header = set_parameters(header, numSamples=56, dwellTime=360 / 56)
    projections = [
        make_acquisition(ifft(line.data[:, ::2], (-1,)), line.idx.kspace_encode_step_1) for line in acquisitions
    ]
    for projection, readout in zip(projections, acquisitions, strict=True):
        projection.flags = readout.flags
    with pytest.raises(zsdugp.InputError, match=r"run along x.* EPICorrGadget"):
        preprocess_acquisitions(header, projections, ZERO_FILL)


def test_train_is_released_at_its_last_readout():
    header, acquisitions = make_epi_scan(2)
    source = iter(acquisitions)
    next(filter(is_image_line, preprocess_acquisitions(header, source, ZERO_FILL)))
    assert len(list(source)) == 3 + 48


def remove_description(header):
    return re.sub(rb"<trajectoryDescription>.*</trajectoryDescription>", b"", header)


def test_scan_without_ramp_times_is_uniform_if_the_gradient_can_reverse():
    header, acquisitions = make_epi_scan(ramp_us=0, delay_us=0, flat_top_us=1200)
    header = header.replace(b"<echo_spacing>1.2<", b"<echo_spacing>1.5<")
    assert compute_line_error(remove_description(header), acquisitions) < 1e-3


@pytest.mark.parametrize(
    ("edit_header", "message"),
    [
        (remove_description, "ramp shape .* unknown.* rampUpTime"),
        (lambda xml: remove_description(xml).replace(b"echo_spacing", b"TI"), "ramp shape .* unknown.* no ramp times"),
        (lambda xml: set_parameters(xml, rampUpTime=0, flatTopTime=0, rampDownTime=0), "sinusoidal"),
        (lambda xml: set_parameters(xml, flatTopTime=100), "do not fit in its gradient lobe"),
        (lambda xml: set_parameters(xml, numSamples=56), "112 samples, but the header's numSamples is 56"),
        (lambda xml: xml.replace(b"<x>56<", b"<x>160<"), "readout-segmented"),
        (lambda xml: xml.replace(b">epi<", b">spiral<"), "'spiral'; non-Cartesian"),
        (lambda xml: remove_description(xml).replace(b">epi<", b">cartesian<"), "ConventionalEPI"),
    ],
)
def test_header_without_a_usable_trajectory_is_refused(edit_header, message):
    header, acquisitions = make_epi_scan()
    with pytest.raises(zsdugp.InputError, match=message):
        list(run_pipeline(edit_header(header), acquisitions, ZERO_FILL))


def test_missing_polarity_flags_are_refused():
    header, acquisitions = make_epi_scan()
    for readout in acquisitions:
        readout.clear_flag(REVERSE)
    with pytest.raises(zsdugp.InputError, match=r"has navigators.* ACQ_IS_REVERSE"):
        list(run_pipeline(header, acquisitions, ZERO_FILL))
    with pytest.raises(zsdugp.InputError, match=r"112 samples for a matrix of 56.* ACQ_IS_REVERSE"):
        list(run_pipeline(header, list(filter(is_image_line, acquisitions)), ZERO_FILL))


def test_missing_navigators_give_one_message_and_no_output(cli, tmp_path):
    header, acquisitions = make_epi_scan(slice_count=2)
    motion_navigator = make_acquisition(np.ones((6, 32)), flags=[ismrmrd.ACQ_IS_NAVIGATION_DATA], slice=1)
    kept = [line for line in acquisitions if not (line.is_flag_set(NAVIGATOR) and line.idx.slice == 1)]
    write_scan(tmp_path / "scan.h5", header, [motion_navigator, *kept])
    status, _, error = cli("recon", "scan.h5", "-o", "out.h5", "--method", "zero-fill", "-q")
    assert status != 0
    assert re.search("slice 1 .* has no navigators.* ACQ_IS_PHASECORR_DATA", " ".join(error.split()))
    assert [path.name for path in tmp_path.iterdir()] == ["scan.h5"]
