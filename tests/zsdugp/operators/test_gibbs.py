import numpy as np
import pytest

import zsdugp


def make_box_kspace(shape):
    """Return the k-space of a box of intensity 1 that spans 47% of the FOV along each axis."""
    kspace = np.ones((), complex)
    for size in shape:
        kspace = kspace[..., None] * 0.47 * np.sqrt(size) * np.sinc(0.47 * (np.arange(size) - size // 2))
    return kspace


@pytest.mark.parametrize(
    ("shape", "coil_count"), [((1, 32, 33), 1), ((28, 32, 33), 1), ((28, 32, 33), 2)], ids=["slice", "volume", "planes"]
)
def test_ringing_is_suppressed_and_edges_stay_sharp(shape, coil_count):
    box = make_box_kspace([size for size in shape if size > 1]).reshape(shape)
    kspace = np.broadcast_to(box / np.sqrt(coil_count), (1, coil_count, *shape))
    plain, suppressed = (
        abs(zsdugp.reconstruct(kspace, method="zero-fill", gibbs_suppression=flag).image[0]) for flag in (False, True)
    )
    interior = tuple(slice(size // 2 - 5, size // 2 + 6) if size > 1 else 0 for size in shape)
    assert np.std(suppressed[interior]) < 0.35 * np.std(plain[interior])
    assert abs(suppressed[interior].mean() - 1) < 0.01
    assert abs(np.diff(suppressed)).max() > 0.6 * abs(np.diff(plain)).max()
