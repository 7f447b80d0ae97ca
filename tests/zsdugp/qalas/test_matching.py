import numpy as np
import pytest
import torch

import zsdugp
from tests.helpers import simulate_qalas_scan
from tests.zsdugp.qalas.protocols import ALTERNATIVE_PROTOCOL
from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL
from zsdugp.simulation.head import Tissue
from zsdugp.simulation.pulses import simulate_qalas_signals
from zsdugp.simulation.qalas import paper_masks

QALAS_SETTINGS = zsdugp.Settings(qalas="published", preset="fast")


def draw_tissue_parameters(count=500):
    rng = np.random.default_rng(0)
    t1_ms, t2_ms = np.exp(rng.uniform(np.log([300, 30]), np.log([4500, 300]), (count, 2))).T
    return t1_ms, t2_ms, rng.uniform(0.6, 1, count), rng.uniform(0.6, 1.4, count)


@pytest.mark.parametrize("protocol", [PUBLISHED_PROTOCOL, ALTERNATIVE_PROTOCOL])
@pytest.mark.parametrize("scale", [1e-20, 3, 1e20])
def test_matching_recovers_tissue_parameters_at_any_phase_and_scale(protocol, scale):
    t1_ms, t2_ms, efficiency, b1 = draw_tissue_parameters()
    image = scale * simulate_qalas_signals(protocol, t1_ms, t2_ms, efficiency, b1) * np.exp(1j * np.arange(len(b1)))
    settings = zsdugp.Settings(**{f"qalas_{name}": value for name, value in vars(protocol).items()})
    maps = zsdugp.match_qalas(image[:, None, None], settings, b1)
    for actual, expected in zip(vars(maps).values(), (t1_ms, t2_ms, scale, efficiency), strict=True):
        np.testing.assert_allclose(actual[0, 0], expected, rtol=5e-3)


def test_background_and_noise_voxels_are_zero():
    image = np.zeros((5, 1, 1, 3), complex)
    image[:, 0, 0, 1] = simulate_qalas_signals(PUBLISHED_PROTOCOL, np.array(900.0), np.array(70.0), 0.9)
    image[:, 0, 0, 2] = 0.003
    t1_ms = zsdugp.match_qalas(torch.from_numpy(image), QALAS_SETTINGS, noise_std=0.005).t1_ms
    np.testing.assert_allclose(t1_ms[0, 0], [0, 900, 0], rtol=1e-3)
    assert not zsdugp.match_qalas(0 * image, QALAS_SETTINGS).t2_ms.any()


def test_undersampled_scan_gives_relaxation_times_and_preserves_signal_polarity():
    plane = simulate_qalas_scan((96, 80))
    result = zsdugp.reconstruct((plane.kspace * paper_masks((96, 80), 4)[:, None])[:, :, None], settings=QALAS_SETTINGS)
    maps = zsdugp.match_qalas(result.image, QALAS_SETTINGS, noise_std=result.noise_std)
    medians = plane.compute_medians(maps.t1_ms[0], maps.t2_ms[0])
    for name in ("T1 in white matter", "T2 in white matter", "T1 in deep grey matter", "T2 in deep grey matter"):
        assert medians[name]["found"] == pytest.approx(medians[name]["true"], rel=0.04)
    inverted, recovered = result.image[[1, 4], 0][:, plane.tissue == Tissue.WHITE]
    assert np.quantile(np.cos(np.angle(inverted * recovered.conj())), 0.95) < -0.99


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"qalas_flip_deg": 4}, "also need qalas_cycle_ms"),
        ({"qalas": "published", "qalas_cycle_ms": 4.5}, "do not fit in the cycle"),
        ({"qalas": "published", "qalas_echoes": 200}, "do not fit between"),
        ({"qalas": "published", "qalas_t2_decay_ms": 0.1}, "give times in ms"),
        ({}, "need the timing"),
    ],
)
def test_missing_or_inconsistent_timing_raises_settings_error(settings, message):
    with pytest.raises(zsdugp.SettingsError, match=message):
        zsdugp.match_qalas(np.ones((5, 1, 8, 8), complex), zsdugp.Settings(**settings))


@pytest.mark.parametrize(
    ("image", "b1", "message"),
    [
        (np.ones((5, 1, 8, 8)), None, "complex"),
        (np.ones((5, 1, 8, 8), complex) * np.arange(5)[:, None, None, None], None, "contrast 0 is empty"),
        (np.ones((4, 1, 8, 8), complex), None, "5, z, y, x"),
        (np.ones((5, 1, 8, 8), complex), np.full((8, 8), 100), "1 is the nominal"),
        (np.ones((5, 1, 8, 8), complex), np.ones((3, 3)), "does not broadcast"),
    ],
)
def test_invalid_image_or_b1_raises_input_error(image, b1, message):
    with pytest.raises(zsdugp.InputError, match=message):
        zsdugp.match_qalas(image, QALAS_SETTINGS, b1)
