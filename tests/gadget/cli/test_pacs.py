"""`recon --pacs` and `store`."""

import shlex
import socket
from pathlib import Path

import pydicom
import pytest

from gadget.sinks.hdf5 import write_scan
from tests.pacs import ABORT, start_receiver
from tests.streams import make_stream_scan

RECON = "recon", "scan.h5", "--method", "zero-fill"


@pytest.fixture(scope="module")
def running_receiver():
    with start_receiver() as receiver:
        yield receiver


@pytest.fixture
def receiver(running_receiver, cli):
    write_scan(Path("scan.h5"), *make_stream_scan())
    running_receiver.datasets.clear()
    return running_receiver


def assert_files_received(receiver, directory, count=3):
    files = [pydicom.dcmread(path) for path in Path(directory).rglob("*.dcm") if path.is_file()]
    assert len(files) == count
    assert {file.SOPInstanceUID: file.PixelData for file in files} == {
        uid: dataset.PixelData for uid, dataset in receiver.datasets.items()
    }


def test_recon_sends_every_scan(cli, receiver):
    Path("copy.h5").write_bytes(Path("scan.h5").read_bytes())
    receiver.statuses = [0xB000]
    options = "-o", "exam", "--format", "dicom", "--pacs", receiver.address, "--ae-title", "MR 1"
    status, _, errors = cli(*RECON, "copy.h5", *options)
    assert (status, errors.count("Sent 3 images")) == (0, 2)
    assert "warning status 0xB000" in errors
    assert "no patient ID" in errors
    assert "MR 1" in receiver.calling_titles
    assert_files_received(receiver, "exam", 6)


@pytest.mark.parametrize(("failure", "cause"), [(0xA700, "status 0xA700"), (ABORT, "connection ended")])
def test_failed_transfer_keeps_the_images_and_names_the_command_that_resends(cli, receiver, failure, cause):
    receiver.statuses = [0, failure]
    status, _, errors = cli(*RECON, "-o", "my scan.dcm", "--pacs", receiver.address, "-q")
    assert (status, "stored 1 of 3 images" in errors, cause in errors) == (1, True, True)
    assert cli(*shlex.split(errors.partition("with: zsdugp ")[2]))[0] == 0
    assert_files_received(receiver, "my scan.dcm")


def test_refused_connection_and_wrong_title_are_distinct_errors(cli, receiver):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        status, _, errors = cli(*RECON, "-o", "out.dcm", "--pacs", f"A@127.0.0.1:{reserved.getsockname()[1]}", "-q")
    assert (status, errors.count("\n"), "cannot connect" in errors) == (1, 1, True)
    assert len(list(Path("out.dcm").iterdir())) == 3
    assert "rejected the AE title" in cli("store", "out.dcm", "--pacs", receiver.address.replace("ARCHIVE", "B"))[2]


def test_invalid_options_fail_before_the_reconstruction(cli, receiver):
    location = receiver.address.partition("@")[2]
    for options, expected in [
        (("-o", "out.nii", "--pacs", receiver.address), "--format dicom"),
        (("-o", "out.dcm", "--pacs", location), "TITLE@HOST:PORT"),
        (("-o", "out.dcm", "--pacs", f"{'A' * 17}@{location}"), "TITLE@HOST:PORT"),
        (("-o", "out.dcm", "--pacs", receiver.address, "--ae-title", "A\\B"), "--ae-title is"),
    ]:
        status, _, errors = cli(*RECON, *options)
        assert (status, expected in errors, list(Path().glob("out*"))) == (1, True, [])


def test_store_refuses_missing_and_truncated_files(cli, receiver):
    assert "not a directory with .dcm files" in cli("store", "absent", "--pacs", receiver.address)[2]
    assert cli(*RECON, "-o", "out.dcm")[0] == 0
    path = min(Path("out.dcm").iterdir())
    path.write_bytes(path.read_bytes()[:-100])
    assert "is damaged" in cli("store", "out.dcm", "--pacs", receiver.address)[2]
    assert not receiver.datasets


def test_doctor_sends_an_echo(cli, receiver, monkeypatch):
    for name in ("_check_phantom", "_check_libraries"):
        monkeypatch.setattr(f"gadget.cli.doctor.{name}", lambda *_: ("skipped", ""))
    assert "answers a C-ECHO" in cli("doctor", "--pacs", receiver.address)[1]
