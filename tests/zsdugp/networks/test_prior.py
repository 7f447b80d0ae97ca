import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zsdugp
from tests.helpers import disable_fit, fft, ifft, nrmse, rss, simulate_coil_volume, simulate_head_scan
from zsdugp.methods import zero_shot
from zsdugp.networks.weights import get_initial_weights
from zsdugp.simulation.patterns import Pattern

FAST, BALANCED = zsdugp.Settings(preset="fast"), zsdugp.Settings()
LINES = Pattern(3, 5 / 8).embedded_lines(96)[:, None]


def reconstruct_slice(kspace, prior=None, settings=BALANCED):
    return zsdugp.reconstruct((kspace * LINES)[None, :, None], settings=settings, prior=prior)


@cache
def get_source_prior():
    return reconstruct_slice(simulate_head_scan().kspace).prior


def test_prior_of_similar_scan_lowers_error_without_fit():
    target = simulate_head_scan(seed=1)
    shipped, transferred = (
        abs(reconstruct_slice(target.kspace, prior, FAST).image[0, 0]) for prior in (None, get_source_prior())
    )
    assert nrmse(transferred, rss(target.clean_kspace)) < nrmse(shipped, rss(target.clean_kspace))


def test_lesion_of_source_scan_does_not_appear_in_target():
    lesion = np.hypot(*(np.indices((96, 80)) - np.array([34, 52])[:, None, None])) < 3
    priors = reconstruct_slice(fft(ifft(simulate_head_scan().kspace) * (1 + lesion))).prior, get_source_prior()
    with_lesion, without = (
        abs(reconstruct_slice(simulate_head_scan().kspace, prior, FAST).image[0, 0]) for prior in priors
    )
    assert abs((with_lesion - without)[lesion].mean()) < 0.005 * without[lesion].mean()


@pytest.mark.parametrize("settings", [FAST, BALANCED])
def test_prior_with_higher_loss_is_ignored(settings):
    weights = 0.05 * torch.randn(get_initial_weights().shape, generator=torch.Generator().manual_seed(0))
    result = reconstruct_slice(simulate_head_scan().kspace, zsdugp.Prior(weights.half()), settings)
    np.testing.assert_array_equal(result.image, reconstruct_slice(simulate_head_scan().kspace, None, settings).image)


def test_diverged_fit_is_discarded(monkeypatch):
    monkeypatch.setattr(zero_shot, "CONSTANTS", replace(zero_shot.CONSTANTS, learning_rate=0.5))
    image = reconstruct_slice(simulate_head_scan().kspace).image
    disable_fit(monkeypatch)
    np.testing.assert_array_equal(image, reconstruct_slice(simulate_head_scan().kspace).image)


@pytest.mark.parametrize("is_volume", [False, True])
def test_scan_is_fitted_once_on_central_slice(is_volume, monkeypatch):
    kspace, calls = simulate_coil_volume(), []
    planes = np.moveaxis(ifft(kspace, (2,)), 2, 0)[:, :, :, None]
    fit_weights = zero_shot.fit_weights
    monkeypatch.setattr(zero_shot, "fit_weights", lambda *arguments: calls.append(0) or fit_weights(*arguments))
    prior = zsdugp.reconstruct(kspace if is_volume else planes).prior
    assert len(calls) == 1
    change, expected = (
        each.weights.float() - get_initial_weights() for each in (prior, zsdugp.reconstruct(planes[4]).prior)
    )
    assert (change - expected).norm() < 0.2 * expected.norm()


def test_prior_round_trips_through_file(tmp_path):
    get_source_prior().save(tmp_path / "prior")
    loaded = zsdugp.Prior.load(tmp_path / "prior")
    assert torch.equal(loaded.weights, get_source_prior().weights)
    assert loaded.n_contrasts == 1


@pytest.mark.parametrize(
    ("version", "weight_count", "dtype"), [(1, 9 * 32 * (16 + 32 + 32 + 16), np.float32), (2, 2_348_160, np.float16)]
)
def test_earlier_prior_round_trips_and_shipped_weights_apply(tmp_path, caplog, version, weight_count, dtype):
    weights = np.cos(np.arange(weight_count, dtype=np.float64) ** 2).astype(dtype) / 10
    np.savez(tmp_path / "prior.npz", zsdugp_prior_version=version, n_contrasts=2, weights=weights)
    zsdugp.Prior.load(tmp_path / "prior.npz").save(tmp_path / "copy.npz")
    prior = zsdugp.Prior.load(tmp_path / "copy.npz")
    np.testing.assert_array_equal(prior.weights, weights)
    assert (prior.version, prior.n_contrasts) == (version, 2)
    actual, expected = (reconstruct_slice(simulate_head_scan().kspace, each, FAST).image for each in (prior, None))
    np.testing.assert_array_equal(actual, expected)
    assert f"has format {version}" in caplog.text


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(tmp_path):
    payload = FileCreatingPickle(tmp_path / "executed")
    (tmp_path / "pickled").write_bytes(pickle.dumps(payload))
    np.savez(tmp_path / "inside.npz", zsdugp_prior_version=1, n_contrasts=1, weights=np.array([payload]))
    torch.save(payload, tmp_path / "torch.pt")
    for name in ("pickled", "inside.npz", "torch.pt"):
        with pytest.raises(zsdugp.InputError, match="is not a prior"):
            zsdugp.Prior.load(tmp_path / name)
    assert not payload.path.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"zsdugp_prior_version": 4}, "has format 4.*upgrade"),
        ({"zsdugp_prior_version": 1}, "damaged"),
        ({"weights": np.full(get_initial_weights().shape, np.nan)}, "damaged"),
    ],
)
def test_invalid_file_raises_input_error(tmp_path, changes, message):
    arrays = {"zsdugp_prior_version": 3, "n_contrasts": 1, "weights": get_source_prior().weights.numpy()}
    np.savez(tmp_path / "prior.npz", **(arrays | changes))
    with pytest.raises(zsdugp.InputError, match=message):
        zsdugp.Prior.load(tmp_path / "prior.npz")


@given(position=st.floats(0, 1), replacement=st.binary(max_size=8), is_truncated=st.booleans())
def test_corrupted_file_raises_input_error_or_loads_unchanged(tmp_path_factory, position, replacement, is_truncated):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    get_source_prior().save(path)
    content = path.read_bytes()
    start = int(position**4 * len(content))
    path.write_bytes(content[:start] + replacement + (b"" if is_truncated else content[start + len(replacement) :]))
    try:
        assert torch.equal(zsdugp.Prior.load(path).weights, get_source_prior().weights)
    except zsdugp.InputError as error:
        assert str(path) in str(error)


def test_prior_with_other_method_raises_input_error():
    with pytest.raises(zsdugp.InputError, match="for the method zsdugp"):
        reconstruct_slice(simulate_head_scan().kspace, get_source_prior(), zsdugp.Settings(method="pocs"))


def test_fit_lowers_error(monkeypatch):
    fitted = abs(reconstruct_slice(simulate_head_scan().kspace).image[0, 0])
    disable_fit(monkeypatch)
    unfitted = abs(reconstruct_slice(simulate_head_scan().kspace).image[0, 0])
    truth = rss(simulate_head_scan().clean_kspace)
    assert nrmse(fitted, truth) < nrmse(unfitted, truth)
