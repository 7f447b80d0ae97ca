"""`zsdugp recon` on arrays whose axes or sampling could be misinterpreted."""

import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import (
    nrmse,
    simulate_head_scan,
    solve_slice,
)
from tests.scans import (
    KSPACE,
)

LINE_MASK = np.arange(64) >= 24


def test_mask_in_npz_file_has_no_coil_axis(cli):
    kspace, mask = np.stack([KSPACE[:2], 2 * KSPACE[:2]]), np.stack([LINE_MASK, LINE_MASK[::-1]])[:, :, None]
    np.savez("masked.npz", kspace=kspace, mask=mask)
    np.save("zeros.npy", kspace * mask[:, None])
    for name in ("masked.npz", "zeros.npy"):
        assert cli("recon", name, "-o", f"{name}.npy", "--method", "pocs")[0] == 0
    np.testing.assert_array_equal(np.load("masked.npz.npy"), np.load("zeros.npy.npy"))
    np.savez("coils.npz", kspace=kspace, mask=mask[None])
    assert "coil to coil" in cli("recon", "coils.npz", "-o", "out.npy")[2]


def test_line_mask_is_not_broadcast_along_the_readout(cli):
    kspace = simulate_head_scan((64, 64)).kspace * LINE_MASK[:, None]
    with pytest.raises(zsdugp.InputError, match=r"mask\[:, None\]"):
        solve_slice(kspace, mask=LINE_MASK)
    np.savez("scan.npz", kspace=kspace, mask=LINE_MASK)
    assert "mask[:, None]" in cli("recon", "scan.npz", "-o", "out.npy")[2]
    assert solve_slice(kspace.swapaxes(1, 2), "zero-fill", mask=LINE_MASK).any()


def test_recon_prints_the_interpreted_array_axes(cli):
    np.save("scan.npy", KSPACE)
    assert "Read 6 coils, 1 slice of 56 x 64 x 1; sampling: full" in cli("recon", "scan.npy", "-o", "a.png")[2]


def apply_fft_round_trip(kspace):
    return torch.fft.fft2(torch.fft.ifft2(torch.from_numpy(kspace.astype(np.complex64)))).numpy()


@pytest.mark.parametrize("coil_count", [1, 4])
def test_rounding_errors_in_skipped_lines_are_treated_as_unacquired(cli, coil_count):
    clean = (simulate_head_scan((64, 56), coil_count).kspace * LINE_MASK[:, None]).astype(np.complex64)
    rounded = apply_fft_round_trip(clean)
    assert rounded.any(2).all()
    expected = solve_slice(clean, "pocs")
    assert nrmse(solve_slice(rounded, "pocs"), expected) < 1e-4
    np.save("rounded.npy", rounded)
    assert "early side skipped" in cli("recon", "rounded.npy", "-o", "out.npy", "--method", "pocs")[2]
    assert nrmse(np.load("out.npy").squeeze(), abs(expected)) < 1e-4


def test_acquired_fraction_refuses_the_opposite_side_of_partial_fourier(cli):
    kspace = simulate_head_scan((64, 56), 1).kspace * LINE_MASK[:, None]
    with pytest.raises(zsdugp.InputError, match="lacks its early lines"):
        zsdugp.reconstruct(kspace[None, :, None], settings=zsdugp.Settings(acquired_fraction=5 / 8))
    np.save("partial.npy", kspace)
    command = "recon", "partial.npy", "-o", "out.npy", "--method", "pocs", "--acquired-fraction", "5/8"
    assert "lacks its early lines" in cli(*command)[2]
    assert cli(*command, "--filled-side", "early")[0] == 0


def test_slices_on_the_coil_axis_log_a_warning(cli):
    np.save("slices.npy", np.concatenate([simulate_head_scan((64, 56), 1, seed=seed).kspace for seed in range(4)]))
    np.save("coils.npy", simulate_head_scan((64, 56), 4).kspace)
    assert "have the same shading" in cli("recon", "slices.npy", "-o", "out.npy", "--method", "sense")[2]
    assert "warning" not in cli("recon", "coils.npy", "-o", "out.npy", "--method", "sense")[2]
