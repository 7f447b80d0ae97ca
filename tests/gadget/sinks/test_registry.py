"""A new output format takes one module and one registry entry."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gadget.sinks.registry import FORMATS, OutputFormat
from tests.scans import KSPACE
from zsdugp.errors import OutputError

TEXT_FORMAT = OutputFormat("text", "plain text", (".txt",))
RECON = ("recon", "--method", "zero-fill", "--quiet")


def write_text_images(path, images, scan):
    np.savetxt(path, np.concatenate([image.data[0, 0] for image in images]), header=scan.fingerprint)


@pytest.fixture
def text_module(cli, monkeypatch):
    """Register `TEXT_FORMAT` with a module that defines only `write_images`, and write `scan.npy`."""
    module = SimpleNamespace(write_images=write_text_images)
    monkeypatch.setitem(sys.modules, "gadget.sinks.formats.text", module)
    np.save("scan.npy", KSPACE)
    FORMATS.append(TEXT_FORMAT)
    yield module
    FORMATS.remove(TEXT_FORMAT)


@pytest.mark.parametrize("output_format", FORMATS, ids=lambda entry: entry.name)
def test_format_module_defines_the_functions_of_its_capabilities(output_format):
    module = output_format.load_module()
    assert callable(module.write_images)
    assert hasattr(module, "write_stream") == output_format.supports_streaming


def test_new_format_is_selected_by_suffix_and_replaces_only_its_own_scan(cli, text_module):
    for name in ("out.npy", "out.txt", "out.txt"):
        assert cli(*RECON, "scan.npy", "-o", name) == (0, "", "")
    np.testing.assert_array_equal(np.loadtxt("out.txt"), np.load("out.npy")[0, 0])
    np.save("other.npy", 2 * KSPACE)
    assert "another scan's images" in cli(*RECON, "other.npy", "-o", "out.txt")[2]
    Path("notes.txt").write_text("user data")
    assert "not an earlier output" in cli(*RECON, "scan.npy", "-o", "notes.txt")[2]
    assert "only magnitudes" in cli(*RECON, "scan.npy", "-o", "out.txt", "--complex")[2]
    assert ".txt" in cli(*RECON, "scan.npy", "-o", "out.unknown")[2]


def test_failure_of_a_new_format_leaves_no_file(cli, text_module):
    def write_and_fail(path, images, scan):
        path.write_text("incomplete")
        raise OutputError("unsupported shape")

    text_module.write_images = write_and_fail
    assert cli(*RECON, "scan.npy", "-o", "out.txt") == (1, "", "error: unsupported shape\n")
    assert list(Path().iterdir()) == [Path("scan.npy")]


@pytest.mark.parametrize("command", ["recon", "send"])
def test_new_format_is_a_choice_of_the_format_option_and_listed_in_help(command):
    registration = f"from gadget.sinks.registry import *; FORMATS.append({TEXT_FORMAT!r})"
    program = f"{registration}; from gadget.cli.main import main; main()"
    arguments = [sys.executable, "-c", program, command]
    assert b"(.txt)" in subprocess.check_output([*arguments, "--help"])
    result = subprocess.run([*arguments, "scan.h5", "-o", "out.png", "--format", "text"], capture_output=True)
    assert b"implies png, but --format is text" in result.stderr
