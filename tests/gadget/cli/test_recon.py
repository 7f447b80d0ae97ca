"""`zsdugp recon` on files, and its handling of errors and signals."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import h5py
import ismrmrd
import numpy as np
import pytest

from gadget.pipeline import scheduler
from gadget.sinks.hdf5 import write_scan
from gadget.sources.simulated import simulate_acquisitions, simulate_header
from tests.helpers import (
    make_acquisitions,
    make_header_xml,
    nrmse,
    read_pixels,
    rss,
    simulate_head_scan,
)
from tests.scans import (
    KSPACE,
)
from zsdugp.simulation.patterns import Pattern

MAIN = "from gadget.cli.main import main; main()"
SENSE_OPTIONS = ("--method", "sense")


@pytest.fixture(scope="module")
def master_scan(tmp_path_factory):
    path, pattern = tmp_path_factory.mktemp("raw") / "scan.h5", Pattern(2, 6 / 8)
    kspace = np.stack([simulate_head_scan(seed=0).kspace, 2 * simulate_head_scan(seed=0).kspace[:, :, ::-1]])
    write_scan(
        path, simulate_header((96, 80), pattern), simulate_acquisitions(kspace, simulate_head_scan().noise, pattern)
    )
    return path


@pytest.fixture
def scan(master_scan, tmp_path):
    return Path(shutil.copy(master_scan, tmp_path))


def snapshot_directory():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(cli, arguments, message):
    before = snapshot_directory()
    status, output, errors = cli("recon", *arguments)
    assert (status, output, len(errors.splitlines())) == (1, "", 1)
    assert errors.startswith("error: ")
    assert message in errors
    assert snapshot_directory() == before


def test_recon_writes_accurate_images_and_leaves_the_input_unchanged(cli, scan):
    raw = scan.read_bytes()
    assert cli("recon", scan, "-o", "new directory/out.h5", "--quiet") == (0, "", "")
    assert scan.read_bytes() == raw
    pixels = read_pixels("new directory/out.h5")
    assert (pixels.shape, pixels.dtype) == ((2, 96, 80), np.float32)
    assert nrmse(pixels[0], rss(simulate_head_scan().clean_kspace)) < 0.05
    with closing(ismrmrd.Dataset("new directory/out.h5", create_if_needed=False)) as dataset:
        assert dataset.read_image("image_0", 1).slice == 1
        assert ismrmrd.xsd.CreateFromDocument(dataset.read_xml_header()).encoding[0].reconSpace.matrixSize.x == 80


def test_flags_override_the_file_and_an_earlier_output_is_replaced(cli, scan):
    Path("settings.yaml").write_text("method: pocs\nseed: 3\n")
    assert cli("recon", scan, "-o", "out.h5", *SENSE_OPTIONS)[0] == 0
    assert cli("recon", scan, "-o", "out.h5", "--config", "settings.yaml", "--seed", "4", "--complex")[0] == 0
    assert (read_pixels("out.h5").shape, read_pixels("out.h5").dtype) == ((2, 96, 80), np.complex64)
    with closing(ismrmrd.Dataset("out.h5", create_if_needed=False)) as dataset:
        meta = ismrmrd.Meta.deserialize(dataset.read_image("image_0", 0).attribute_string)
    assert (meta["zsdugp_method"], meta["zsdugp_seed"]) == ("pocs", "4")


def test_hdf5_group_with_a_nonstandard_name_is_found(cli, scan):
    with h5py.File(scan, "r+") as file:
        file.move("dataset", "measurement 7")
    assert cli("recon", scan, "-o", "out.h5", *SENSE_OPTIONS)[0] == 0
    assert len(read_pixels("out.h5")) == 2


def test_invalid_inputs_are_refused(cli, scan):
    Path("cut.h5").write_bytes(scan.read_bytes()[:100_000])
    Path("text.h5").write_text("not a scan")
    with h5py.File("fastmri.h5", "w") as file:
        file["kspace"] = np.zeros(3)
    h5py.File("empty.h5", "w").close()
    write_scan(
        Path("nan.h5"), make_header_xml((96, 80)), make_acquisitions(simulate_head_scan().kspace * np.nan, range(2))
    )
    write_scan(
        Path("uncalibrated.h5"),
        make_header_xml((96, 80)),
        make_acquisitions(simulate_head_scan().kspace, range(0, 96, 2)),
    )
    cli("recon", scan, "-o", "images.h5", *SENSE_OPTIONS)
    for name, message in {
        "missing.h5": "No such file",
        ".": "directory",
        "cut.h5": "truncated or damaged",
        "text.h5": "none of the supported formats",
        "fastmri.h5": "fastMRI",
        "empty.h5": "not ISMRMRD",
        "images.h5": "no raw data",
        "nan.h5": "NaN",
        "uncalibrated.h5": "coil maps cannot be made",
    }.items():
        assert_refused(cli, [name, "-o", "out.h5"], message)


def test_invalid_scan_does_not_stop_the_other_scans(cli, scan):
    Path("bad.h5").write_text("not a scan")
    shutil.copy(scan, "second.mrd")
    status, _, errors = cli("recon", scan, "bad.h5", "second.mrd", "-o", "images", "--format", "numpy", *SENSE_OPTIONS)
    assert (status, sorted(os.listdir("images"))) == (1, ["scan.npy", "second.npy"])  # noqa: PTH208
    assert "bad.h5" in errors
    assert "1 of 3 scans failed" in errors
    assert cli("recon", scan, "second.mrd", "-o", "images", "-q", *SENSE_OPTIONS) == (0, "", "")
    assert_refused(cli, [scan, "second.mrd", "-o", "out.h5"], "need a directory")
    assert_refused(cli, [scan, "images/scan.h5", "-o", "other"], "would both be written")


def test_invalid_settings_are_refused(cli, scan):
    Path("typo.yaml").write_text("methd: sense")
    assert_refused(cli, [scan, "-o", "out.h5", "--config", "typo.yaml"], "did you mean 'method'")
    assert_refused(cli, [scan, "-o", "out.h5", "--config", "missing.yaml"], "missing.yaml")
    assert_refused(cli, [scan, "-o", "out.h5", "--preset", "slow"], "preset cannot be 'slow'")
    assert_refused(cli, [scan, "-o", "out.h5", "--device", "cuda:63"], "not available")


def test_unsafe_or_invalid_output_paths_are_refused(cli, scan):
    Path("link.h5").symlink_to(scan)
    os.link(scan, "hard.h5")
    shutil.copy(scan, "other_scan.h5")
    Path("subdir.h5").mkdir()
    Path("settings.yaml").write_text("seed: 1")
    for name, message in {
        "scan.h5": "is the input",
        "link.h5": "is the input",
        "hard.h5": "is the input",
        "other_scan.h5": "not an earlier output",
        "subdir.h5": "directory",
        "out.tiff": "end its name in",
        "settings.yaml/out.h5": "cannot write",
    }.items():
        assert_refused(cli, [scan, "-o", name], message)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_keeps_the_earlier_output_and_removes_temporary_files(cli, scan, name):
    number = getattr(signal, name)
    cli("recon", scan, "-o", "out.h5", *SENSE_OPTIONS)
    before = snapshot_directory()
    # Background jobs inherit ignored signals.
    program = f"import signal as s; s.signal(s.SIGINT, s.default_int_handler); s.signal(s.SIGHUP, s.SIG_DFL); {MAIN}"
    command = [sys.executable, "-c", program, "recon", scan, "-o", "out.h5", "--method", "paper"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(Path().glob(".zsdugp-*")):
            time.sleep(0.05)
        process.send_signal(number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert snapshot_directory() == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_write_error_gives_one_message_and_leaves_no_file(scan, tmp_path):
    program = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (20000, 20000)); {MAIN}"
    command = [sys.executable, "-B", "-c", program, "recon", scan, "-o", "out.h5", *SENSE_OPTIONS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: cannot write out.h5: File too large\n")
    assert list(tmp_path.iterdir()) == [scan]


def test_corrupt_hdf5_read_times_out_and_other_scans_continue(scan, master_scan, tmp_path):
    content = bytearray(scan.read_bytes())
    start = content.rindex(b"GCOL") + 16  # the objects in a heap of samples
    content[start : start + 4096] = bytes(4096)
    scan.write_bytes(content)
    command = [sys.executable, "-c", MAIN, "recon", scan, "-o", "out.h5"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "damaged" in result.stderr
    assert list(tmp_path.iterdir()) == [scan]

    command = [*command[:-2], shutil.copy(master_scan, tmp_path / "intact.h5"), "-o", "images", *SENSE_OPTIONS]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120).returncode == 1
    assert len(read_pixels(tmp_path / "images/intact.h5")) == 2


def test_progress_bar_on_a_terminal_shows_the_remaining_time(cli, scan, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    errors = cli("recon", scan, "-o", "out.h5", *SENSE_OPTIONS)[2]
    assert "100%" in errors
    assert "left" in errors


def test_help_loads_no_heavy_library():
    program = "import sys, gadget.cli.app; print({'torch', 'numpy', 'matplotlib', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_interrupt_during_import_exits_without_traceback():
    hook = "def interrupt(event, args):\n    if event == 'import' and args[0] == 'typer': raise KeyboardInterrupt"
    program = f"import sys\n{hook}\nsys.addaudithook(interrupt)\n{MAIN}"
    result = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "")


@pytest.mark.parametrize(
    "arguments", [("-o", "out.h5", "--maps", "vector.npy"), ("-o", "x" * 300 + ".h5"), ("vector.npy", "-o", "x" * 300)]
)
def test_invalid_maps_and_overlong_paths_give_an_error_message(cli, arguments):
    np.save("scan.npy", KSPACE)
    np.save("vector.npy", np.ones(6))
    status, _, errors = cli("recon", "scan.npy", *arguments, "--method", "sense")
    assert (status, errors.startswith("error: "), "reconstruction failed" in errors) == (1, True, False)


def test_unexpected_error_in_one_scan_does_not_stop_the_next(cli, monkeypatch, tmp_path):
    solve_frames = scheduler.solve_with_extra_series

    def fail_once(*arguments):
        monkeypatch.setattr(scheduler, "solve_with_extra_series", solve_frames)
        raise RuntimeError("unexpected")

    monkeypatch.setattr(scheduler, "solve_with_extra_series", fail_once)
    for name in ("a.npy", "b.npy"):
        np.save(name, KSPACE)
    status, _, errors = cli("recon", "a.npy", "b.npy", "-o", "out", "--method", "zero-fill")
    assert (status, "a.npy: the reconstruction failed (RuntimeError" in errors) == (1, True)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["b.h5"]


def test_output_with_trailing_slash_is_a_directory(cli, tmp_path):
    for name in ("first", "second"):
        np.save(name, KSPACE)
        assert cli("recon", f"{name}.npy", "-o", "all/", "--format", "numpy", "--method", "zero-fill")[0] == 0
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == ["first.npy", "second.npy"]
    assert "names a directory" in cli("recon", "first.npy", "-o", "image.npy/")[2]
