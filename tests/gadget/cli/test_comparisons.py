"""`zsdugp demo` and `zsdugp evaluate`."""

import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.io import savemat

from gadget.sinks.hdf5 import write_scan
from tests.helpers import (
    add_noise,
    make_acquisitions,
    make_header_xml,
    read_pixels,
    simulate_head_scan,
    simulate_volume_kspace,
)
from tests.scans import (
    make_partial_fourier_scan,
    make_scan_header,
)

METRIC_NAMES = {"complex_nrmse", "magnitude_nrmse", "psnr_db", "ssim", "skipped_nrmse", "seconds"}


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())["methods"]


def test_demo_writes_a_report_in_which_zsdugp_has_the_lowest_nrmse(cli):
    status, table, _ = cli("demo")
    methods = read_metrics("zsdugp-demo")
    assert status == 0
    assert min(methods, key=lambda name: methods[name]["magnitude_nrmse"]) == "zsdugp"
    assert all(name in table and set(metrics) == METRIC_NAMES for name, metrics in methods.items())
    assert imread("zsdugp-demo/comparison.png").std() > 0.1
    assert read_pixels("zsdugp-demo/simulated_images.h5").shape == (1, 224, 192)


def test_low_field_demo_has_lower_nrmse_than_the_baselines(cli):
    assert cli("demo", "--low-field", "--preset", "fast")[0] == 0
    errors = {name: metrics["magnitude_nrmse"] for name, metrics in read_metrics("zsdugp-demo").items()}
    assert errors["zsdugp"] < 0.7 * min(errors["zero-fill"], errors["pocs"])
    assert imread("zsdugp-demo/steps.png").std() > 0.1


def test_evaluate_takes_one_plane_of_a_volume(cli):
    savemat("scan.mat", {"kSpace3D": add_noise(simulate_volume_kspace(), 0.02)})
    assert cli("evaluate", "scan.mat", "--method", "zero-fill,adaptive", "--slice", 5)[0] == 0
    errors = [metrics["complex_nrmse"] for metrics in read_metrics("zsdugp-evaluation").values()]
    assert errors[1] < errors[0]
    assert "from 0 to 11" in cli("evaluate", "scan.mat", "--slice", 12)[2]


def test_evaluate_gives_the_same_metrics_from_an_array_and_from_a_file(cli):
    np.save("scan.npy", simulate_head_scan().kspace)
    slices = make_acquisitions(simulate_head_scan(seed=1).kspace)
    slices += make_acquisitions(simulate_head_scan().kspace, slice=1, position=(0, 0, 5))
    write_scan(Path("scan.h5"), make_header_xml((96, 80)), slices)
    options = ("--method", "zero-fill,adaptive", "--fraction", "6/8", "--skipped", "late", "--acceleration", 3)
    assert cli("evaluate", "scan.npy", "-o", "array", *options)[0] == 0
    assert cli("evaluate", "scan.h5", "-o", "file", *options)[0] == 0
    from_array, from_file = read_metrics("array"), read_metrics("file")
    assert list(from_array) == ["zero-fill", "adaptive"]
    assert from_array["adaptive"]["complex_nrmse"] == pytest.approx(from_file["adaptive"]["complex_nrmse"])
    assert from_array["adaptive"]["complex_nrmse"] < 0.5 * from_array["zero-fill"]["complex_nrmse"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["undersampled.npy"], "already undersampled"),
        (["real.npy"], "complex k-space"),
        (["short.npy"], "truncated"),
        (["two.npz"], "no array named"),
        (["missing.npy"], "No such file"),
        (["scan.npy", "--fraction", "1/3"], "above 1/2"),
        (["scan.npy", "--fraction", "half"], "5/8"),
        (["scan.npy", "--method", "grappa"], "method cannot be"),
        (["scan.npy", "--slice", "1"], "no slice 1"),
    ],
)
def test_evaluate_refuses_invalid_inputs_and_options(cli, arguments, message):
    kspace = simulate_head_scan().kspace
    np.save("scan.npy", kspace)
    np.save("undersampled.npy", kspace * (np.arange(96) % 2)[:, None])
    np.save("real.npy", abs(kspace))
    np.savez("two.npz", a=kspace, b=kspace)
    Path("short.npy").write_bytes(Path("scan.npy").read_bytes()[:999])
    status, _, errors = cli("evaluate", *arguments)
    assert status == 1
    assert message in errors
    assert not Path("zsdugp-evaluation").exists()


def test_noisy_reference_is_reported_and_skipped_lines_are_scored(cli):
    np.save("scan.npy", simulate_head_scan(coil_count=1, snr=6).kspace)
    _, table, _ = cli("evaluate", "scan.npy", "--methods", "zero-fill,adaptive")
    methods = read_metrics("zsdugp-evaluation")
    assert "own noise" in table
    assert methods["adaptive"]["skipped_nrmse"] < methods["zero-fill"]["skipped_nrmse"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", ["metrics.json", "comparison.png"])
def test_report_replaces_only_an_earlier_report(cli, name):
    np.save("scan.npy", simulate_head_scan().kspace)
    command = "evaluate", "scan.npy", "--method", "zero-fill", "-o", "."
    Path(name).write_text('{"version": 1}')
    assert (cli(*command)[0], cli("demo", "-o", ".")[0], Path(name).read_text()) == (1, 1, '{"version": 1}')
    Path(name).unlink()
    assert [cli(*command)[0] for _ in range(2)] == [0, 0]


def test_evaluate_refuses_a_volume_with_gaps_along_z(cli):
    kspace = simulate_volume_kspace() * (np.arange(12) % 2 == 0)[:, None, None]
    np.save("scan.npy", kspace[None, None])
    status, _, errors = cli("evaluate", "scan.npy", "--method", "pocs")
    assert (status, "volume is accelerated" in errors) == (1, True)


@pytest.mark.parametrize("name", ["simulated_scan.h5", "simulated_images.h5"])
def test_demo_does_not_overwrite_user_files(cli, tmp_path, name):
    write_scan(tmp_path / name, make_scan_header(replace=("0_0_0_1", "scanner")), make_partial_fourier_scan())
    before = (tmp_path / name).read_bytes()
    assert cli("demo", "-o", ".")[0] == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
