"""MaRGE's file formats (.mat, HDF5 and MRD v2), and MRD v2 streams in general."""

import io
import json
import os
import runpy
from importlib import metadata
from itertools import permutations
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy.io import loadmat, savemat

import zsdugp
from gadget.sinks.hdf5 import write_scan
from gadget.sources import matlab, mrd2
from tests.helpers import VOLUME_AXES, add_noise, fft, ifft, make_acquisition, nrmse, simulate_volume_kspace

FULL_KSPACE = add_noise(simulate_volume_kspace((10, 24, 20)), 0.05)
MEASURED_KSPACE = FULL_KSPACE * (np.arange(10) < 7)[:, None, None]
FOV_CM = np.array([12.0, 15.0, 18.0])
ZERO_FILL = ("--method", "zero-fill", "--quiet")


@pytest.fixture
def mrd():
    try:
        return mrd2.load_mrd()
    except zsdugp.InputError as error:
        pytest.skip(str(error))


def make_mat_fields(kspace=MEASURED_KSPACE, axes=(1, 2, 0), **overrides):
    fields = {"kSpace3D": kspace, "nPoints": kspace.shape[::-1], "axesOrientation": axes, "fov": FOV_CM}
    fields |= {"dfov": [1.0, 2, 3], "parFourierFraction": 0.7, "k_fill": "ZP", "subject_name": "Private^Name"}
    return fields | overrides


def read_single_image(path="out.h5"):
    with h5py.File(path) as file:
        series = file["dataset/image_0"]
        assert len(series["data"]) == 1
        return series["data"][0, 0], series["header"][0], ismrmrd.Meta.deserialize(series["attributes"][0])


def assert_matches_measured_volume(pixels):
    np.testing.assert_allclose(pixels, abs(ifft(MEASURED_KSPACE, VOLUME_AXES)), atol=1e-5)


@pytest.mark.parametrize(("kspace", "k_fill"), [(MEASURED_KSPACE, "ZP"), (FULL_KSPACE, "POCS")])
def test_mat_file_excludes_partitions_filled_by_console(cli, kspace, k_fill):
    savemat("scan.mat", make_mat_fields(kspace, k_fill=k_fill))
    assert cli("recon", "scan.mat", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    pixels, head, _ = read_single_image()
    assert_matches_measured_volume(pixels)
    assert [list(head[name]) for name in ("field_of_view", "position")] == [[150, 180, 120], [1, 2, 3]]
    assert [head[name].argmax() for name in ("read_dir", "phase_dir", "slice_dir")] == [1, 2, 0]
    assert b"Private" not in Path("out.h5").read_bytes()


def test_mat_file_averages_give_noise_estimate_and_tuning_is_recorded(cli):
    clean = simulate_volume_kspace((10, 24, 20))[:7]
    scans = np.stack([add_noise(clean, 0.1, seed) * np.exp(1j * drift) for seed, drift in enumerate((-1, 1))])
    shifted = np.pad(scans.mean(0), ((0, 3), (0, 0), (0, 0))) * np.exp(2j * np.pi * np.arange(20) * 3 / 20)
    savemat("scan.mat", make_mat_fields(shifted, data_full=scans))
    assert cli("recon", "scan.mat", "-o", "out.h5", "--method", "adaptive", "-q") == (0, "", "")
    pixels, _, meta = read_single_image()
    assert nrmse(pixels, np.roll(abs(ifft(simulate_volume_kspace((10, 24, 20)), VOLUME_AXES)), -3, 2)) < 0.12
    tuning = json.loads(meta["zsdugp_tuning"])
    assert tuning["noise_std"] == pytest.approx(0.1 / 2**0.5, rel=0.1)
    assert {"prior_weight", "symmetry_trust", "decay_z"} < set(tuning)


def test_negative_rd_direction_negates_read_dir(cli):
    savemat("scan.mat", make_mat_fields(rd_direction=-1))
    assert cli("recon", "scan.mat", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    pixels, head, _ = read_single_image()
    assert_matches_measured_volume(pixels)
    assert list(head["read_dir"]) == [0, -1, 0]


def test_double_image_file_uses_measured_echoes(cli):
    echoes = {"kSpace3D_odd_echoes": MEASURED_KSPACE, "kSpace3D_even_echoes": MEASURED_KSPACE}
    savemat("scan.mat", make_mat_fields(fft(abs(ifft(MEASURED_KSPACE, VOLUME_AXES)), VOLUME_AXES), **echoes))
    assert cli("recon", "scan.mat", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    assert_matches_measured_volume(read_single_image()[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kSpace3D": abs(FULL_KSPACE)}, "not one complex array"),
        ({"kSpace3D": {"a": 1j}}, "not one complex array"),
        ({"kSpace3D": "text"}, "not one complex array"),
        ({"nPoints": [24, 20, 10]}, "not nPoints"),
        ({"axesOrientation": [0, 0, 1]}, "axesOrientation"),
        ({"fov": "wide"}, "fov is not 3 real numbers"),
        ({"kSpace3D": FULL_KSPACE * np.nan}, "NaN"),
        ({"kSpace3D": np.zeros((1, 1, 5000), complex)}, "passes the limit"),
        ({"kSpace3D": None}, "holds no kSpace3D"),
    ],
)
def test_invalid_mat_file_is_rejected(cli, overrides, message):
    savemat("scan.mat", {name: value for name, value in make_mat_fields(**overrides).items() if value is not None})
    status, _, errors = cli("recon", "scan.mat", "-o", "out.h5", *ZERO_FILL)
    assert (status, Path("out.h5").exists()) == (1, False)
    assert message in errors


@settings(max_examples=8)
@given(length=st.integers(1, 39_000))
def test_truncated_mat_file_is_rejected(length):
    file = io.BytesIO()
    savemat(file, dict(reversed(make_mat_fields(FULL_KSPACE.astype(complex), k_fill="POCS").items())))
    with pytest.raises(zsdugp.InputError):
        list(matlab.read_mat(io.BytesIO(file.getvalue()[:length])))


@pytest.mark.parametrize("partition_count", [7, 10])
def test_hdf5_export_counters_and_directions_are_converted(cli, partition_count):
    order, readouts = np.random.default_rng(0).permutation(24), []
    for scan, partition, shot in np.ndindex(2, partition_count, 24):
        samples = np.pad(FULL_KSPACE[None, partition, order[shot]], ((0, 0), (4, 4)), constant_values=99)
        counters = {"slice": partition + 1, "contrast": shot % 4 + 1, "repetition": 6 * partition + shot // 4 + 1}
        vectors = {"read_dir": (0, 0, 1), "phase_dir": (1, 0, 0), "slice_dir": (0, 1, 0)}  # for the axes 1, 2, 0
        fields = {"average": scan + 1, "center_sample": 0, "discard_pre": 4, "discard_post": 4, **counters, **vectors}
        readouts.append(make_acquisition(samples, order[shot] + 1, [ismrmrd.ACQ_LAST_IN_SLICE], **fields))
    write_scan(Path("scan.h5"), b"<ismrmrdHeader><experimentalConditions/></ismrmrdHeader>", readouts)
    assert cli("recon", "scan.h5", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    pixels, head, _ = read_single_image()
    np.testing.assert_allclose(
        pixels, abs(ifft(MEASURED_KSPACE if partition_count == 7 else FULL_KSPACE, VOLUME_AXES)), atol=1e-5
    )
    assert [head[name].argmax() for name in ("read_dir", "phase_dir", "slice_dir")] == [1, 2, 0]


def encode_mrd2_stream(mrd, kspace, axes=None, last_partition=None, fraction=None, has_swapped_limits=False):
    """Return a stream of `kspace`. `axes` selects MaRGE's layout, and `last_partition` its exporter with limits."""
    sizes, encoding, header = np.array(kspace.shape[::-1]), mrd.EncodingType(), mrd.Header()
    is_reordered = axes and not last_partition
    x, y, z = (sizes[np.argsort(axes)] if is_reordered else sizes).tolist()
    encoding.encoded_space = encoding.recon_space = mrd.EncodingSpaceType(
        matrix_size=mrd.MatrixSizeType(x=x, y=y, z=z), field_of_view_mm=mrd.FieldOfViewMm(x=2 * x, y=2 * y, z=2 * z)
    )
    if last_partition:
        encoding.encoding_limits.kspace_encoding_step_1 = mrd.LimitType(maximum=23, center=12)
        encoding.encoding_limits.kspace_encoding_step_2 = mrd.LimitType(maximum=last_partition, center=5)
    if has_swapped_limits:
        encoding.encoding_limits.kspace_encoding_step_0 = mrd.LimitType(maximum=z - 1, center=z // 2)
        encoding.encoding_limits.kspace_encoding_step_2 = mrd.LimitType(maximum=x - 1, center=x // 2)
    header.encoding.append(encoding)
    if axes:
        parameter = mrd.UserParameterStringType(name="axesOrientation", value=",".join(map(str, axes)))
        shift = mrd.UserParameterStringType(name="dfov", value="0.001,0.002,0.003")
        doubles = [mrd.UserParameterDoubleType(name="parFourierFraction", value=fraction)] if fraction else []
        header.user_parameters = mrd.UserParametersType(
            user_parameter_string=[parameter, shift], user_parameter_double=doubles
        )
    items = []
    for partition, line in np.ndindex(kspace.shape[:2]):
        counters = {"kspace_encode_step_1": line, "kspace_encode_step_2": partition}
        head = mrd.AcquisitionHeader(idx=mrd.EncodingCounters(**counters, slice=partition if is_reordered else None))
        items.append(mrd.StreamItem.Acquisition(mrd.Acquisition(head=head, data=kspace[None, partition, line])))
    file = io.BytesIO()
    with mrd.BinaryMrdWriter(file) as writer:
        writer.write_header(header)
        writer.write_data(items)
    return file.getvalue()


@pytest.mark.parametrize("axes", [None, *permutations(range(3))])
def test_mrd2_input_gives_mrd2_output_along_marge_axes(cli, mrd, axes):
    Path("scan.bin").write_bytes(encode_mrd2_stream(mrd, MEASURED_KSPACE, axes))
    for _ in range(2):  # the second run replaces the first one's output
        assert cli("recon", "scan.bin", "-o", "out.mrd", *ZERO_FILL) == (0, "", "")
    with mrd.BinaryMrdReader("out.mrd") as reader:
        assert (reader.read_header().user_parameters is None) == (axes is None)
        (item,) = reader.read_data()
    assert isinstance(item, mrd.StreamItem.ImageFloat)
    assert list(item.value.head.field_of_view) == [2 * size for size in item.value.data.shape[:0:-1]]
    assert_matches_measured_volume(item.value.data[0].transpose(axes[::-1] if axes else (0, 1, 2)))


@pytest.mark.parametrize(
    ("last_partition", "fraction", "flags"),
    [(7, None, ()), (None, 0.78, ()), (None, None, ("--acquired-fraction", "0.7"))],
)
def test_mrd2_stream_excludes_filled_partitions(cli, mrd, last_partition, fraction, flags):
    Path("scan.bin").write_bytes(encode_mrd2_stream(mrd, FULL_KSPACE, (2, 0, 1), last_partition, fraction))
    assert cli("recon", "scan.bin", "-o", "out.h5", *ZERO_FILL, *flags) == (0, "", "")
    assert list(read_single_image()[1]["position"]) == ([2, 3, 1] if last_partition else [1, 2, 3])
    assert_matches_measured_volume(read_single_image()[0])


def test_denoising_export_with_swapped_limits_has_fov_along_scanner_axes(cli, mrd):
    Path("scan.bin").write_bytes(encode_mrd2_stream(mrd, MEASURED_KSPACE, (1, 2, 0), 9, has_swapped_limits=True))
    assert cli("recon", "scan.bin", "-o", "out.h5", *ZERO_FILL) == (0, "", "")
    pixels, head, _ = read_single_image()
    assert_matches_measured_volume(pixels)
    assert [list(head[name]) for name in ("field_of_view", "position")] == [[48, 40, 20], [1, 2, 3]]


def test_concatenated_mrd2_streams_are_rejected(mrd):
    with pytest.raises(zsdugp.InputError, match="second scan"):
        list(mrd2.read_mrd2(io.BytesIO(2 * encode_mrd2_stream(mrd, MEASURED_KSPACE))))


def test_raw_data_in_mrd2_are_never_overwritten(cli, mrd):
    for name in ("scan.bin", "other.bin"):
        Path(name).write_bytes(encode_mrd2_stream(mrd, MEASURED_KSPACE))
    assert "not an earlier output" in cli("recon", "scan.bin", "-o", "other.bin")[2]


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(fraction=st.floats(0, 0.9999))
def test_truncated_mrd2_stream_is_rejected(mrd, fraction):
    stream = encode_mrd2_stream(mrd, MEASURED_KSPACE)
    with pytest.raises(zsdugp.InputError, match="truncated"):
        list(mrd2.read_mrd2(io.BytesIO(stream[: int(fraction * len(stream))])))


def test_schema_mismatch_error_gives_remedy(cli, mrd):
    Path("scan.bin").write_bytes(encode_mrd2_stream(mrd, MEASURED_KSPACE).replace(b'"Mrd"', b'"Old"', 1))
    status, _, errors = cli("recon", "scan.bin", "-o", "out.h5")
    assert status == 1
    assert "export it again with that release" in errors


@pytest.mark.parametrize(("python", "remedy"), [((3, 11), "Python 3.12 or later"), ((3, 12), "; run `pip install mrd")])
def test_outdated_python_or_mrd_python_error_gives_remedy(cli, monkeypatch, python, remedy):
    monkeypatch.setattr(metadata, "version", lambda _: "2.1.1")
    monkeypatch.setattr(mrd2, "sys", type("System", (), {"version_info": python}))
    Path("scan.bin").write_bytes(b"yardl\x01\0\0\0")
    status, _, errors = cli("recon", "scan.bin", "-o", "out.h5")
    assert status == 1
    assert remedy in errors


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("exporter", "reader"), [("_recon", ""), ("", ""), ("", "_noise"), ("_noise", "_noise")])
@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 2, 0)])
def test_round_trip_through_marge_exporter_and_reader(cli, mrd, exporter, reader, axes):
    if not (checkout := os.environ.get("ZSDUGP_MARGE")):
        pytest.skip("ZSDUGP_MARGE does not name a checkout of MaRGE")
    scripts = Path(checkout, "marge/marge_tyger")
    if not (exporter_path := scripts / f"fromMATtoMRD3D_RARE{exporter}.py").exists():
        pytest.skip(f"this branch of MaRGE has no {exporter_path.name}")
    if not exporter and not (scripts / "fromMATtoMRD3D_RARE_recon.py").exists():
        pytest.skip("in this branch of MaRGE, fromMATtoMRD3D_RARE.py is not the denoising exporter")
    samples = np.c_[np.zeros((FULL_KSPACE.size, 3)), MEASURED_KSPACE.ravel()]
    timing = {"acqTime": 4.0, "bw_MHz": 0.03, "rd_grad_amplitude": 1e-3, "partialAcquisition": 2}
    noise = {"nNoise": 2, "data_noise": add_noise(np.zeros((2, 20)), 0.05)}
    savemat("scan.mat", make_mat_fields(axes=axes, sampledCartesian=samples, **timing, **noise))
    runpy.run_path(str(exporter_path))["matToMRD"]("scan.mat", "scan.bin")
    assert cli("recon", "scan.bin", "-o", "out.bin", *ZERO_FILL)[::2] == (0, "")
    fields = ("recon_image", "recon_kspace") if reader else ("recon_image",)
    runpy.run_path(str(scripts / f"fromMRDtoMAT3D{reader}.py"))["export"]("out.bin", "scan.mat", *fields)
    assert_matches_measured_volume(np.squeeze(loadmat("scan.mat")["recon_image"]))


@pytest.mark.parametrize(
    ("name", "shape"), [("osi2_nexus_3d.mrd", (10, 100, 100)), ("marge_2021_2d.mat", (1, 120, 60))]
)
def test_real_console_files_need_no_options(cli, reference_data, name, shape):
    assert cli("recon", reference_data / "data/files" / name, "-o", "out.h5", "-q") == (0, "", "")
    assert cli("recon", reference_data / "data/files" / name, "-o", "zero_filled.h5", *ZERO_FILL) == (0, "", "")
    pixels, zero_filled = read_single_image()[0], read_single_image("zero_filled.h5")[0]
    assert pixels.shape == shape
    assert 0 < nrmse(pixels, zero_filled) < 0.03


def test_real_mrd2_stream_matches_reference_kspace(cli, mrd, reference_data):
    assert cli("recon", reference_data / "data/files/marge_phantom_mrd2.mrd", "-o", "out.h5", *ZERO_FILL)[0] == 0
    kspace = np.load(reference_data / "data/kspace/lowfield_phantom_3d.npz")["kspace"][0, 0]
    assert nrmse(read_single_image()[0], abs(ifft(kspace, VOLUME_AXES))) < 1e-4
