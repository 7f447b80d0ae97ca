"""`zsdugp recon` on MRD streams."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gadget.sinks.hdf5 import write_scan
from tests.helpers import read_pixels
from tests.streams import (
    CLOSE,
    encode_acquisitions,
    encode_config_name,
    encode_text,
    encode_waveform,
    make_stream_scan,
    parse_response,
    reconstruct_offline,
)

HEADER, ACQUISITIONS = make_stream_scan()
STREAM = encode_text(3, HEADER) + encode_waveform() + encode_acquisitions(ACQUISITIONS) + CLOSE
RECON = [sys.executable, "-c", "from gadget.cli.main import main; main()", "recon", "--method", "pocs"]
requires_fifos = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")


@pytest.mark.parametrize(
    ("file", "stream"), [("scan.bin", STREAM), ("scan.h5", encode_config_name() + STREAM)], ids=["bin", "h5"]
)
def test_stream_is_detected_by_content_and_gives_the_same_pixels(cli, file, stream):
    Path(file).write_bytes(stream)
    assert cli("recon", file, "-o", "out.h5", "--preset", "fast")[0] == 0
    np.testing.assert_array_equal(read_pixels("out.h5"), reconstruct_offline(HEADER, ACQUISITIONS, preset="fast"))


def test_stream_file_replaces_only_an_earlier_output(cli):
    write_scan(Path("scan.h5"), HEADER, ACQUISITIONS)
    for method in ("sense", "pocs"):
        assert cli("recon", "scan.h5", "-o", "out.bin", "--method", method)[0] == 0
    response = parse_response(Path("out.bin").read_bytes())
    assert (response.header, len(response.images)) == (HEADER, 3)
    np.testing.assert_array_equal(response.get_pixels(), reconstruct_offline(HEADER, ACQUISITIONS, method="pocs"))
    Path("raw.bin").write_bytes(STREAM)
    status, _, errors = cli("recon", "scan.h5", "-o", "raw.bin")
    assert (status, "not an earlier output" in errors, Path("raw.bin").read_bytes()) == (1, True, STREAM)


@pytest.mark.parametrize(
    ("stream", "cause"),
    [(STREAM[:-2], "before its close"), (b"", "after 0 bytes"), (b"yardl\1\0", "MRD v2"), (CLOSE, "no XML header")],
    ids=["truncated", "empty", "v2", "no_header"],
)
def test_invalid_stream_leaves_no_output(cli, stream, cause):
    Path("scan.bin").write_bytes(stream)
    status, _, errors = cli("recon", "scan.bin", "-o", "out.bin")
    assert (status, cause in errors, [path.name for path in Path().iterdir()]) == (1, True, ["scan.bin"])


def test_second_scan_in_stream_is_an_error(cli):
    Path("scan.bin").write_bytes(2 * STREAM)
    status, _, errors = cli("recon", "scan.bin", "-o", "out.bin", "--method", "pocs")
    assert (status, "second scan" in errors) == (1, True)


def test_standard_input_and_output_give_the_same_pixels():
    result = subprocess.run([*RECON, "-", "-o", "-"], input=STREAM, capture_output=True, check=True)
    expected = reconstruct_offline(HEADER, ACQUISITIONS, method="pocs")
    np.testing.assert_array_equal(parse_response(result.stdout).get_pixels(), expected)


def test_error_ends_the_process_while_its_input_is_still_open():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*RECON, "-", "-o", "-"], **pipes) as process:
        process.stdin.write(encode_text(3, "<ismrmrdHeader/>"))
        process.stdin.flush()
        assert process.wait(60) == 1
        assert (process.stdout.read(), process.stderr.read().count(b"\n")) == (b"", 1)


@requires_fifos
def test_named_pipes_can_be_written_and_read_sequentially(tmp_path):
    source, sink = tmp_path / "in", tmp_path / "out"
    for pipe in (source, sink):
        os.mkfifo(pipe)
    with subprocess.Popen([*RECON, source, "-o", sink, "-q"]) as process:
        source.write_bytes(STREAM)
        pixels = parse_response(sink.read_bytes()).get_pixels()
        np.testing.assert_array_equal(pixels, reconstruct_offline(HEADER, ACQUISITIONS, method="pocs"))
    assert process.returncode == 0


@requires_fifos
@pytest.mark.parametrize("options", [[], ["--preset", "none"]])
def test_named_pipe_reader_gets_end_of_file_on_failure(tmp_path, options):
    os.mkfifo(sink := tmp_path / "out")
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(sink.read_bytes)
        result = subprocess.run([*RECON, "-", "-o", sink, *options], input=STREAM[:9000], capture_output=True)
        assert (result.returncode, received.result(60)) == (1, b"")
