import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.gadget.sources.test_array_files import KSPACE, write_cfl
from tests.helpers import rss

ZERO_FILL = "--method", "zero-fill", "-q"


def test_output_has_the_dimensions_of_the_input(cli):
    gains = np.arange(1, 13).reshape(2, 3, 2, 1, 1, 1)  # slice, time, echo
    write_cfl("scan", gains * KSPACE, dimensions := [20, 24, 1, 4, 1, 2, 1, 1, 1, 1, 3, 1, 1, 2, 1, 1])
    for _ in range(2):  # the second run replaces its own output
        assert cli("recon", "scan", "-o", "out.cfl", *ZERO_FILL)[0] == 0
    assert Path("out.hdr").read_text().splitlines()[1].split() == list(map(str, [20, 24, 1, 1, *dimensions[4:]]))
    pixels = np.fromfile("out.cfl", "<c8").reshape(2, 3, 2, 24, 20)
    np.testing.assert_allclose(abs(pixels).max((3, 4)) / rss(KSPACE).max(), gains[..., 0, 0, 0], rtol=0.05)


@pytest.mark.parametrize("output", ["scan.cfl", "other.cfl"])
def test_foreign_files_are_not_replaced(cli, output):
    write_cfl("scan", KSPACE, [20, 24, 1, 4])
    Path("other.hdr").write_text("an Analyze header")
    expected = {path: path.read_bytes() for path in Path().iterdir()}
    assert cli("recon", "scan", "-o", output, *ZERO_FILL)[0] == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == expected


@pytest.mark.skipif(not shutil.which("bart"), reason="bart is not installed")
def test_bart_reads_the_image_of_its_own_kspace(cli):
    for command in ("phantom -k -x 32 full", "resize -c 0 40 full kspace", "fft -iu 3 kspace expected"):
        subprocess.run(["bart", *command.split()], check=True)
    assert cli("recon", "kspace.cfl", "-o", "image.cfl", "--complex", *ZERO_FILL)[0] == 0
    subprocess.run(["bart", "nrmse", "-t", "0.001", "expected", "image"], check=True)
