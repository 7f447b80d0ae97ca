"""Format detection, and the contract between a source and the registry."""

import io

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import zsdugp
from gadget.mrd.protocol import Message, MessageId
from gadget.sinks.hdf5 import write_scan
from gadget.sources import registry
from gadget.sources.source import InputFile, Source
from tests.helpers import make_acquisitions, nrmse, rss
from tests.scans import KSPACE, make_scan_header
from tests.streams import CLOSE, encode_text


def write_fastmri(path):
    with h5py.File(path, "w") as file:
        file["kspace"] = KSPACE[None]


def write_npy(path):
    with path.open("wb") as file:
        np.save(file, KSPACE)


WRITERS = {
    "fastMRI": write_fastmri,
    "ISMRMRD HDF5": lambda path: write_scan(path, make_scan_header(), make_acquisitions(KSPACE)),
    "MATLAB or MaRGE .mat": lambda path: savemat(path, {"kSpace3D": KSPACE}, appendmat=False),
    "NumPy": write_npy,
    "MRD stream": lambda path: path.write_bytes(encode_text(3, make_scan_header()) + CLOSE),
    "MRD v2 stream": lambda path: path.write_bytes(b"yardl\x01\0\0\0"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_is_detected_from_content_without_consuming_it(tmp_path, name):
    WRITERS[name](path := tmp_path / "scan")
    file = InputFile(path)
    assert registry.detect_source(file).name == name
    with file.stream:
        assert file.stream.read() == path.read_bytes()


def test_unknown_format_error_names_the_path_and_every_source(tmp_path):
    (path := tmp_path / "notes.txt").write_text("not a scan")
    with pytest.raises(zsdugp.InputError, match=r"cannot read .*notes\.txt") as error:
        registry.open_scan(file := InputFile(path))
    assert all(source.name in str(error.value) for source in registry.SOURCES)
    assert file.stream.closed


@pytest.mark.parametrize("container", [list, iter])
def test_registered_source_is_used_by_commands(cli, tmp_path, monkeypatch, container):
    def read_file(file):
        kspace = np.load(io.BytesIO(file.read().removeprefix(b"TEST")))
        return container([Message(MessageId.HEADER, make_scan_header()), *make_acquisitions(kspace)])

    monkeypatch.setattr(registry, "SOURCES", (*registry.SOURCES, Source.from_prefixes("test", (b"TEST",), read_file)))
    write_npy(path := tmp_path / "scan")
    path.write_bytes(b"TEST" + path.read_bytes())

    _, items = registry.open_scan(file := InputFile(path))
    assert isinstance(items, list) == file.stream.closed == (container is list)
    assert len(list(items)) == KSPACE.shape[1]
    assert file.stream.closed

    assert cli("inspect", path)[0] == 0
    assert cli("recon", path, "-o", "out.npy", "--method", "zero-fill")[0] == 0
    assert nrmse(np.load("out.npy").squeeze(), rss(KSPACE)) < 0.01
