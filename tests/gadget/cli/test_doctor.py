"""`zsdugp doctor`."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import zsdugp

ROOT = Path(__file__).parents[3]


def run_doctor(cli, *options):
    """Return the exit status, and the status and text of each check by name."""
    exit_status, output, _ = cli("doctor", *options)
    return exit_status, {name: finding for name, *finding in re.findall(r"(\S+) +(\S+) +(.*)", output)}


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("GADGETRON_HOME", raising=False)


def test_working_installation_passes(cli):
    exit_status, findings = run_doctor(cli)
    assert (exit_status, findings["Libraries"][0], findings["Gadgetron"][0]) == (0, "ok", "skipped")
    assert float(findings["Phantom"][1].split()[-1]) < 0.08


def test_wrong_image_and_missing_library_fail(cli, monkeypatch):
    monkeypatch.setattr("gadget.cli.doctor.ScanSettings", lambda **_: zsdugp.Settings(method="zero-fill"))
    monkeypatch.setitem(sys.modules, "nibabel", None)
    exit_status, findings = run_doctor(cli)
    assert (exit_status, findings["Phantom"][0]) == (1, "FAILED")
    assert "reinstall nibabel" in findings["Libraries"][1]


def test_gadgetron_needs_the_chains_and_a_python_with_the_gadget(cli, monkeypatch):
    def write_program(name, script):
        Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
        Path("bin", name).chmod(0o755)

    monkeypatch.setattr("gadget.cli.doctor._check_phantom", lambda _: ("skipped", ""))
    Path("bin").mkdir()
    write_program("gadgetron", "")
    assert "lacks zsdugp_parallel.xml" in run_doctor(cli)[1]["Gadgetron"][1]
    shutil.copytree(ROOT / "config_xml", "share/gadgetron/config")
    for script, expected in [
        ("exit 1", "cannot import the gadget"),
        ("echo 0.1.0", "has zsdugp 0.1.0"),
        (f'PYTHONPATH="{ROOT}" exec "{sys.executable}" "$@"', "imports the gadget"),
    ]:
        write_program("python", script)
        exit_status, findings = run_doctor(cli)
        assert (exit_status, expected in findings["Gadgetron"][1]) == (int("PYTHONPATH" not in script), True)
