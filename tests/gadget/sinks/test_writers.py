"""Overwrite protection, partial outputs after an error, and streaming of dynamic series."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

from gadget.sinks.atomic import write_atomically
from gadget.sinks.hdf5 import write_scan
from gadget.sources.hdf5 import read_scan
from tests.helpers import make_acquisitions, make_header_xml, read_pixels, simulate_head_scan
from tests.streams import CLOSE, Response, encode_acquisitions, encode_text

SHAPE = (16, 12)
KSPACE = simulate_head_scan(SHAPE, 1).kspace
HEADER = make_header_xml(SHAPE)
ZERO_FILL = ("--method", "zero-fill", "--quiet")


def make_series(repetition_count, **fields):
    return [line for index in range(repetition_count) for line in make_acquisitions(KSPACE, repetition=index, **fields)]


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["out.h5", "out.bin", "out.dcm", "out.nii", "out.nii.gz", "out.npy", "out.png"])
def test_output_is_replaced_only_by_the_same_scan(cli, name):
    scans = {"first": (HEADER, 1), "other_patient": (HEADER.replace(b"Private", b"Other"), 1), "rescan": (HEADER, 2)}
    for directory, (header, gain) in scans.items():
        Path(directory).mkdir()
        write_scan(Path(directory, "scan.h5"), header, make_acquisitions(gain * KSPACE))
    for _ in range(2):
        assert cli("recon", "first/scan.h5", "-o", name, *ZERO_FILL) == (0, "", "")
    expected = read_files()
    for directory in ("other_patient", "rescan"):
        status, _, errors = cli("recon", f"{directory}/scan.h5", "-o", name, *ZERO_FILL)
        assert (status, "another scan's images" in errors, read_files()) == (1, True, expected)


def test_staging_directory_is_removed_only_after_its_process_exits(tmp_path):
    for name in (".zsdugp-k1lled_0", ".zsdugp-notes"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "image.dcm").write_text("Private^Name")
    with write_atomically(tmp_path / "first") as first, write_atomically(tmp_path / "second") as second:
        first.write_text("1")
        second.write_text("2")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".zsdugp-notes", "first", "second"]


def test_truncated_series_is_written_up_to_the_error_and_never_replaces_a_complete_output(cli):
    stream = encode_text(3, HEADER) + encode_acquisitions(make_series(4)) + CLOSE
    Path("complete.bin").write_bytes(stream)
    Path("truncated.bin").write_bytes(stream[:-1000])
    status, _, errors = cli("recon", "truncated.bin", "-o", "out.h5", *ZERO_FILL)
    assert (status, "the 3 images before this error were written" in errors) == (1, True)
    partial_pixels = read_pixels("out.h5")
    assert cli("recon", "complete.bin", "-o", "out.h5", *ZERO_FILL)[0] == 0
    assert cli("recon", "truncated.bin", "-o", "out.h5", *ZERO_FILL)[0] == 1
    assert len(read_pixels("out.h5")) == 4
    np.testing.assert_array_equal(read_pixels("out.h5")[:3], partial_pixels)


def test_file_with_unstated_outer_averages_is_reconstructed_without_streaming(cli):
    lines = make_series(3)
    lines += [line for index in range(3) for line in make_acquisitions(3 * KSPACE, repetition=index, average=1)]
    write_scan(Path("scan.h5"), HEADER, lines)
    write_scan(Path("mean.h5"), HEADER, make_acquisitions(2 * KSPACE))
    for name in ("scan", "mean"):
        assert cli("recon", f"{name}.h5", "-o", f"{name}.npy", *ZERO_FILL) == (0, "", "")
    np.testing.assert_allclose(np.load("scan.npy"), np.load("mean.npy").repeat(3, 0), atol=1e-5)


def test_series_with_outer_slice_loop_is_written_in_position_order(cli):
    lines = [
        line
        for index, repetition in np.ndindex(2, 3)
        for line in make_acquisitions(
            KSPACE * (1 + repetition + 3 * index), repetition=repetition, slice=index, position=(0, 0, -5 * index)
        )
    ]
    write_scan(Path("scan.h5"), HEADER, lines)
    assert "3 repetitions, 2 slices" in cli("recon", "scan.h5", "-o", "out.npy", "--method", "zero-fill")[2]
    levels = np.load("out.npy").mean((2, 3))
    np.testing.assert_allclose(levels / levels[0, 1], [[4, 1], [5, 2], [6, 3]], rtol=1e-3)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
def test_pipe_receives_a_repetition_before_the_input_ends(cli):
    response = Response()

    def exchange_streams():
        with Path("in").open("wb", buffering=0) as source:
            source.write(encode_text(3, HEADER) + encode_acquisitions(make_series(2)))
            with Path("out").open("rb") as sink:
                response.read_message(sink).read_message(sink)
                source.write(CLOSE)
                response.read_until_close(sink)

    for name in ("in", "out"):
        os.mkfifo(name)
    (thread := threading.Thread(target=exchange_streams, daemon=True)).start()
    assert cli("recon", "in", "-o", "out", *ZERO_FILL)[0] == 0
    thread.join(60)
    assert [image.repetition for image in response.images] == [0, 1]


def test_large_hdf5_series_is_read_on_demand_with_the_same_pixels(cli, monkeypatch):
    write_scan(Path("scan.h5"), HEADER, make_series(3))
    assert cli("recon", "scan.h5", "-o", "eager.npy", *ZERO_FILL)[0] == 0
    monkeypatch.setattr("gadget.sources.hdf5._MAX_EAGER_BYTES", 1)
    scan = read_scan(Path("scan.h5"), defers_series=True)
    assert (len(scan.acquisitions), len(list(scan.deferred))) == (17, 31)
    assert cli("recon", "scan.h5", "-o", "deferred.npy", *ZERO_FILL)[0] == 0
    assert Path("deferred.npy").read_bytes() == Path("eager.npy").read_bytes()
