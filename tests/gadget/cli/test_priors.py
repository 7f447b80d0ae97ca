"""`--save-prior` and `--prior`."""

from pathlib import Path

import numpy as np
import pytest

import zsdugp
from gadget.sinks.hdf5 import write_scan
from tests.helpers import nrmse, read_pixels
from tests.streams import make_stream_scan

FAST_OPTIONS = ("--preset", "fast", "-q")


def test_saved_prior_warm_starts_a_later_reconstruction(cli):
    write_scan(Path("scan.h5"), *make_stream_scan())
    status, _, errors = cli("recon", "scan.h5", "-o", "cold.h5", "--save-prior", "head.npz", *FAST_OPTIONS)
    assert (status, "fits no network" in errors) == (0, True)
    assert cli("recon", "scan.h5", "-o", "cold.h5", "--save-prior", "head.npz", "-q") == (0, "", "")
    assert zsdugp.Prior.load("head.npz").n_contrasts == 1
    assert b"Private" not in Path("head.npz").read_bytes()
    assert cli("recon", "scan.h5", "-o", "warm.h5", "--prior", "head.npz", *FAST_OPTIONS) == (0, "", "")
    assert cli("recon", "scan.h5", "-o", "plain.h5", *FAST_OPTIONS) == (0, "", "")
    warm_distance, plain_distance = (
        nrmse(read_pixels(name), read_pixels("cold.h5")) for name in ("warm.h5", "plain.h5")
    )
    assert 0 < warm_distance < min(plain_distance, 0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--save-prior", "scan.h5"), "not an earlier prior"),
        (("--save-prior", "data.npz"), "not an earlier prior"),
        (("--save-prior", "out.h5"), "over the output"),
        (("--save-prior", "new.npz", "--method", "pocs"), "makes no prior"),
        (("--prior", "data.npz"), "is not a prior"),
        (("--prior", "missing.npz"), "cannot read the prior"),
    ],
)
def test_invalid_prior_options_are_refused_and_change_no_file(cli, options, message):
    write_scan(Path("scan.h5"), *make_stream_scan())
    np.savez("data.npz", kspace=np.ones(3))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, errors = cli("recon", "scan.h5", "-o", "out.h5", *options)
    assert (status, message in errors) == (1, True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
