"""Siemens twix input."""

import sys
import tracemalloc
from pathlib import Path

import ismrmrd
import nibabel
import numpy as np
import pydicom
import pytest

from gadget.mrd.epi import EpiTiming
from gadget.mrd.header import parse_header
from gadget.mrd.readouts import is_adjustment, is_noise
from gadget.preprocessing.chain import preprocess_acquisitions
from gadget.sources.registry import open_scan
from gadget.sources.simulated_epi import EpiProtocol, simulate_epi_acquisitions
from gadget.sources.source import InputFile
from tests import twix_files as twix
from tests.diffusion_scans import encode_b_matrix
from tests.helpers import fft, ifft, make_random_complex, nrmse, read_pixels
from tests.multiband_scans import collapse_stack, simulate_stack
from tests.twix_files import Block, encode_measurement, encode_multi_raid, make_blocks
from zsdugp import InputError, Settings

pytest.importorskip("twixtools", reason="the extra `siemens` is not installed")

OPTIONS = "--method", "zero-fill", "--quiet"
Y, X = np.mgrid[-8:8, -8:8]
IMAGE = np.exp(-((Y - 2) ** 2) / 6 - (X + 3) ** 2 / 2.5)  # along (phase, read)
COIL_IMAGES = np.multiply.outer([0.6, 0.8j], IMAGE)
KSPACE = 2**0.5 * fft(np.pad(COIL_IMAGES, [(0, 0), (0, 0), (8, 8)]))


def write_file(blocks, *earlier, is_vb=False, **options):
    measurement = encode_measurement(blocks, is_vb=is_vb, **options)
    Path("scan.dat").write_bytes(measurement if is_vb else encode_multi_raid(*earlier, measurement))


def read_file():
    message, readouts = open_scan(InputFile(Path("scan.dat")))
    return message.body, list(readouts)


def assert_image_matches(pixels, tolerance=1e-4):
    np.testing.assert_allclose(pixels / pixels.max(), IMAGE, atol=tolerance)


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("is_vb", [True, False])
def test_corrected_lines_give_the_object_at_its_patient_position(cli, is_vb):
    factors = np.array([-7.9 + 3.8j, 2])
    blocks = make_blocks(KSPACE, position=(10, 20, 30))
    for block in blocks[6:10]:
        block.samples, block.flags = block.samples / factors[:, None], twix.CORRECTION
    blocks.insert(3, Block(np.zeros((1, 0)), twix.SYNC))
    write_file(blocks, factors=factors, is_vb=is_vb)
    assert cli("recon", "scan.dat", "-o", "out.nii", *OPTIONS) == (0, "", "")
    image = nibabel.load("out.nii")
    assert_image_matches(image.get_fdata()[..., 0].T)
    # The phase direction is posterior and the read direction is right, so the peak is 12 mm left and 8 mm posterior.
    np.testing.assert_allclose(image.affine @ [5, 10, 0, 1], [-22, -28, 30, 1], atol=1e-3)


def test_scanner_centre_cut_offs_and_reflected_echo(cli):
    padded = np.pad(KSPACE[:, 2:], [(0, 0), (0, 0), (3, 3)], constant_values=9)
    fields = {"centre": (19, 6, 0), "cut_off": (3, 3)}
    reflected = make_blocks(padded[..., ::-1], flags=twix.REFLECT, counters={"echo": 1}, **fields)
    write_file(make_blocks(padded, **fields) + reflected)
    assert cli("recon", "scan.dat", "-o", "out.h5", "--complex", *OPTIONS) == (0, "", "")
    for pixels in read_pixels("out.h5"):
        assert_image_matches(abs(pixels), 0.01)
        assert np.ptp(np.angle(pixels / pixels[10, 5])[IMAGE > 0.2]) < 0.05
    assert parse_header(read_file()[0]).sequence.values["TE"] == [5, 15]


def test_oversampling_is_cropped_and_interpolation_is_omitted():
    ascconv = {"sKSpace.ucDimension": "0x4", "sKSpace.lImagesPerSlab": 8, "sKSpace.dSliceOversamplingForDialog": 0.5}
    sizes = {"NImageCols": 32, "NImageLins": 32, "iPEFTLength": 40, "i3DFTLength": 12}
    write_file(make_blocks(KSPACE, centre=(16, 9, 4)), ascconv=ascconv, phaseOversampling=0.25, **sizes)
    (space,) = parse_header(read_file()[0]).spaces
    assert (space.encoded.matrix, space.encoded.fov_mm) == ((12, 20, 32), (7.5, 80, 128))
    assert (space.recon.matrix, space.recon.fov_mm) == ((8, 16, 16), (5, 64, 64))
    assert (space.centre_partition, space.centre_line) == (4, 9)


def test_header_is_valid_and_its_fields_reach_dicom(cli):
    patient = {"tPatientName": "Müller^A&B", "PatientID": "007", "PatientBirthDay": "19700203", "lPatientSex": 1}
    frame_uid = "1.3.12.2.1107.5.2.19.45385.1.20210611152715820.0.0.0"
    write_file(make_blocks(KSPACE), tFrameOfReference=frame_uid, **patient)
    assert ismrmrd.xsd.CreateFromDocument(read_file()[0]).subjectInformation.patientID == "007"
    assert cli("recon", "scan.dat", "-o", "out.dcm", *OPTIONS) == (0, "", "")
    dataset = pydicom.dcmread(next(Path("out.dcm").iterdir()))
    assert (dataset.PatientName, dataset.PatientBirthDate, dataset.PatientSex) == ("Müller^A&B", "19700203", "F")
    assert (dataset.StudyDate, dataset.StudyTime, dataset.PatientPosition) == ("20210611", "152715", "FFS")
    assert (dataset.RepetitionTime, dataset.EchoTime, "InversionTime" in dataset) == (20, 5, False)


def test_adjustment_gives_noise_and_prescan_in_the_channel_order_of_the_scan(cli):
    noise, array = make_random_complex(3, 64), make_random_complex(3, 16, 32)
    prescan = make_blocks(array) + make_blocks(array[:2], counters={"set": 1}, coil_select=1)
    adjustment = encode_measurement(
        [Block(noise, twix.NOISE), *prescan], 8, coils=("B", "C", "A"), tProtocolName="AdjCoilSens"
    )
    write_file([Block(KSPACE[:, 8], twix.NOISE), *make_blocks(KSPACE)], adjustment)
    assert cli("recon", "scan.dat", "-o", "out.nii", *OPTIONS)[0] == 0
    xml, readouts = read_file()
    readouts = preprocess_acquisitions(xml, readouts, Settings())
    (noise_readout,) = filter(is_noise, readouts)
    np.testing.assert_allclose(noise_readout.data, noise[[2, 0]], rtol=1e-6)
    assert (noise_readout.sample_time_us, readouts[-1].sample_time_us) == (5, 10)
    lines = list(filter(is_adjustment, readouts))[1:]
    for set_index, expected in enumerate((array[[2, 0]], array[:2])):
        samples = np.stack([line.data for line in lines if line.idx.set == set_index], 1)
        np.testing.assert_allclose(samples, expected.conj(), rtol=1e-6)
    assert parse_header(xml).spaces[lines[0].encoding_space_ref].recon.matrix == (1, 8, 8)


@pytest.mark.parametrize(
    ("options", "dwell_us"), [({"is_vb": True}, 30.048), ({}, 30), ({"SoftwareVersions": "syngo MR XA60"}, 5)]
)
def test_own_noise_scan_has_the_dwell_time_of_its_software(options, dwell_us):
    write_file([Block(np.ones((2, 256)), twix.NOISE), *make_blocks(KSPACE)], **options)
    assert read_file()[1][0].sample_time_us == pytest.approx(dwell_us, abs=1e-3)


def test_diffusion_epi_is_regridded_and_has_sidecars(cli):
    protocol, blocks = EpiProtocol(acquired_fraction=1, pixel_mm=4, offset_mm=20), []
    for readout in simulate_epi_acquisitions(np.array([[fft(COIL_IMAGES)]] * 2), protocol):
        flags = twix.NOISE * is_noise(readout) | twix.REFLECT * readout.is_flag_set(ismrmrd.ACQ_IS_REVERSE)
        flags |= (twix.PHASE_CORRECTION | twix.FEEDBACK) * readout.is_flag_set(ismrmrd.ACQ_IS_PHASECORR_DATA)
        counters = {"line": readout.idx.kspace_encode_step_1, "repetition": readout.idx.repetition}
        b_matrix = encode_b_matrix(800 * readout.idx.repetition, (0.6, 0.8, 0))
        blocks.append(Block(readout.data.conj(), flags, counters, (16, 8, 0), (-20, 0, 0), ice_parameters=b_matrix))
    times = {"RampupTime": 140, "FlattopTime": 360, "RampdownTime": 140, "DelaySamplesTime": 32, "DestSamples": 32}
    times = {f"alRegrid{name}": f"{value} 0" for name, value in (times | {"Mode": 2}).items()}
    write_file(blocks, ascconv={"sRXSPEC.alDwellTime[0]": 18000}, lEchoSpacing=640, **times)
    assert parse_header(read_file()[0]).spaces[0].epi == EpiTiming(140, 360, 140, 32, 32, 18)
    assert cli("recon", "scan.dat", "-o", "dwi.nii", *OPTIONS)[0] == 0
    assert_image_matches(nibabel.load("dwi.nii").get_fdata()[..., 0, 1].T, 0.01)
    assert Path("dwi.bval").read_text() == "0 800\n"
    np.testing.assert_allclose(np.loadtxt("dwi.bvec")[:, 1], [-0.6, 0.8, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("ascconv", "parameters"),
    [
        ({"sSliceAcceleration.lMultiBandFactor": 2, "sSliceAcceleration.lFOVShiftFactor": 4}, {}),
        ({"tSequenceFileName": '"cmrr_mbep2d_bold"'}, {"alICEProgramPara": "0 " * 11 + "2 0 0 4"}),
    ],
)
def test_multiband_is_described_and_its_reference_is_marked(ascconv, parameters):
    slices = {f"sSliceArray.asSlice[{index}].sPosition.dTra": 5 * index for index in range(4)}
    blocks = make_blocks(KSPACE, flags=twix.SINGLE_BAND) + make_blocks(KSPACE, counters={"ida": 1})
    write_file(blocks, ascconv={"sSliceArray.lSize": 4, **slices, **ascconv}, **parameters)
    xml, readouts = read_file()
    multiband = ismrmrd.xsd.CreateFromDocument(xml).encoding[0].parallelImaging.multiband
    assert (multiband.multiband_factor, multiband.spacing[0].dZ, multiband.deltaKz) == (2, [10], 1 / 40)
    assert [readout.idx.user[0] for readout in readouts] == [1] * 16 + [0] * 16


def test_multiband_file_gives_every_slice(cli):
    stack = np.pad(ifft(simulate_stack(2)), [(0, 0), (0, 0), (0, 0), (32, 32)])
    kspace, blocks = fft(stack), []
    for index, single_band in enumerate(kspace):
        blocks += make_blocks(single_band, None, twix.SINGLE_BAND, {"slice": index}, position=(0, 0, 20 * index))
    blocks += make_blocks(collapse_stack(kspace, (0, 1 / 3))[0])
    write_file(blocks, size=48, coils="ABCDEFGH", ascconv={"sSliceAcceleration.lMultiBandFactor": 2})
    assert cli("recon", "scan.dat", "-o", "images.h5", "--method", "sense", "--quiet")[0] == 0
    expected = np.linalg.norm(stack, axis=1)[..., 24:72]
    assert max(map(nrmse, read_pixels("images.h5"), expected)) < 0.03


def test_inspect_and_evaluate_read_twix(cli):
    write_file(make_blocks(fft(np.pad(COIL_IMAGES, [(0, 0), (16, 16), (40, 40)]))), size=48)
    status, output, _ = cli("inspect", "scan.dat")
    assert (status, "96 x 48 x 1 encoded" in output) == (0, True)
    status, output, _ = cli("evaluate", "scan.dat", "--method", "pocs")
    assert (status, "pocs" in output.lower()) == (0, True)


@pytest.mark.parametrize("is_vb", [True, False])
def test_file_truncated_anywhere_is_rejected(cli, is_vb):
    write_file(make_blocks(KSPACE), is_vb=is_vb)
    content = Path("scan.dat").read_bytes()
    end_block_bytes = 128 + 8 * 16
    for size in (*range(30, len(content) - 1000, 997), len(content) - end_block_bytes * (1 if is_vb else 3)):
        Path("scan.dat").write_bytes(content[:size])
        with pytest.raises(InputError, match=r"truncated.*copy it again"):
            read_file()
    status, _, errors = cli("recon", "scan.dat", "-o", "out.h5")
    assert (status, "Traceback" in errors, Path("out.h5").exists()) == (1, False, False)


@pytest.mark.parametrize(
    ("block", "options", "message"),
    [
        (Block(np.zeros((0, 0))), {}, "damaged: the data block at byte"),
        (Block(KSPACE[:, 0], twix.CORRECTION), {"factors": [1]}, "no factors for their 2 channels"),
        (Block(KSPACE[:, 0]), {"alRegridMode": "4 1"}, "ramp shape.*alRegridMode is 4"),
        (Block(KSPACE[:, 0]), {"ascconv": {"sKSpace.ucTrajectory": 2}}, "radial; non-Cartesian"),
        (Block(KSPACE[:, 0]), {"ascconv": {"alTE.x": 1}}, "protocol is unreadable"),
        (Block(KSPACE[:, 0]), {"iPEFTLength": ""}, "no image matrix"),
    ],
)
def test_invalid_measurement_is_rejected(block, options, message):
    write_file([block, *make_blocks(KSPACE)], **options)
    with pytest.raises(InputError, match=message):
        read_file()


def test_missing_extra_is_named(monkeypatch):
    write_file(make_blocks(KSPACE))
    monkeypatch.setitem(sys.modules, "twixtools", None)
    with pytest.raises(InputError, match=r"zsdugp\[siemens\]"):
        read_file()


def test_long_series_is_read_in_a_fraction_of_its_size():
    samples = np.ones((16, 512))
    write_file([Block(samples, counters={"repetition": index}) for index in range(300)])
    tracemalloc.start()
    readout_count = sum(1 for _ in open_scan(InputFile(Path("scan.dat")))[1])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert readout_count == 300
    assert peak_bytes < Path("scan.dat").stat().st_size / 4
