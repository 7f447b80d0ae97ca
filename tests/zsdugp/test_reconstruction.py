import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import zsdugp
from tests.helpers import fft, ifft, make_random_complex, nrmse, rss, simulate_head_scan, solve_slice
from zsdugp.backend.context import SolveContext
from zsdugp.calibration.outliers import find_outliers
from zsdugp.config.methods import METHODS
from zsdugp.data.problem import Problem
from zsdugp.execution import planning
from zsdugp.operators.encoding import SenseOperator
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

PATTERN = Pattern(2, 6 / 8)
SENSE = zsdugp.Settings(method="sense")


def make_undersampled_kspace(seed=0):
    return simulate_head_scan(seed=seed).kspace * PATTERN.embedded_lines(96)[:, None]


def test_image_depends_only_on_the_seed_setting():
    first = solve_slice(make_undersampled_kspace(), preset="balanced")
    torch.manual_seed(123)
    state = torch.get_rng_state()
    np.testing.assert_array_equal(solve_slice(make_undersampled_kspace(), preset="balanced"), first)
    assert torch.equal(torch.get_rng_state(), state)
    assert 0 < nrmse(solve_slice(make_undersampled_kspace(), preset="balanced", seed=1), first) < 0.02


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_image_is_invariant_to_input_scale(scale):
    image = solve_slice(make_undersampled_kspace() * np.float32(scale), "adaptive")
    assert nrmse(image / np.float32(scale), solve_slice(make_undersampled_kspace(), "adaptive")) < 1e-3


@pytest.mark.parametrize("method", ["zsdugp", "sense"])
def test_slices_of_a_batch_are_independent(method, monkeypatch):
    monkeypatch.setattr(planning, "get_batch_size", lambda *_: 8)  # as on a GPU
    folded = simulate_head_scan((192, 80)).kspace[:, ::2] * PATTERN.embedded_lines(96)[:, None]
    slices = [make_undersampled_kspace(0), 30 * make_undersampled_kspace(1), simulate_head_scan().kspace, folded]
    settings = zsdugp.Settings(method=method, preset="fast")
    batched = zsdugp.reconstruct(np.stack(slices)[:, None, :, None], settings=settings).image
    assert batched.shape == (4, 1, 1, 96, 80)
    for image, kspace in zip(batched[:, 0, 0], slices, strict=True):
        assert nrmse(image, solve_slice(kspace, method)) < 3e-3


def test_tensor_input_in_inference_mode_returns_a_tensor_and_is_not_modified():
    with torch.inference_mode():
        kspace = torch.from_numpy(make_undersampled_kspace())
        image = solve_slice(kspace)
    assert image.dtype == torch.complex64
    np.testing.assert_array_equal(kspace.numpy(), make_undersampled_kspace())
    np.testing.assert_array_equal(image.numpy(), solve_slice(make_undersampled_kspace()))


def test_samples_outside_the_mask_are_ignored():
    mask = PATTERN.embedded_lines(96)[:, None]
    np.testing.assert_array_equal(
        solve_slice(simulate_head_scan().kspace, "sense", mask=mask), solve_slice(make_undersampled_kspace(), "sense")
    )


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_separate_calibration_may_have_any_size_and_scale(scale):
    kspace = simulate_head_scan().kspace * PATTERN.get_regular_lines(96)[:, None]
    image = solve_slice(kspace, "adaptive", calibration=scale * simulate_head_scan().kspace[:, None, 36:60, 20:60])
    assert nrmse(abs(image), rss(simulate_head_scan().clean_kspace)) < 0.06


def test_given_maps_set_the_scale_and_phase():
    maps, truth = 3j * simulate_coil_maps((96, 80), 8), ifft(simulate_head_scan(coil_count=1).clean_kspace[0])
    kspace = fft(truth * maps) * Pattern(2, 1).get_regular_lines(96)[:, None]
    assert nrmse(solve_slice(kspace, "adaptive", maps=maps[:, None]), truth) < 0.03


def test_repeats_give_the_noise_level():
    repeats = simulate_head_scan().clean_kspace[None, None, :, None] + 0.02 * make_random_complex(4, 1, 8, 1, 96, 80)
    result = zsdugp.reconstruct(repeats.mean(0), repeats=repeats, settings=SENSE)
    assert result.noise_std == pytest.approx(0.02 * np.sqrt(2 / 4), rel=0.05)


def test_coil_compression_tolerates_a_zero_channel():
    kspace = simulate_head_scan(coil_count=24).kspace.copy()
    kspace[5] = 0
    assert nrmse(abs(solve_slice(kspace * PATTERN.embedded_lines(96)[:, None], "adaptive")), rss(kspace)) < 0.06


def test_low_resolution_is_interpolated_not_extrapolated():
    kspace = np.pad(simulate_head_scan(coil_count=1, snr=300).kspace, ((0, 0), (16, 16), (0, 0)))
    assert nrmse(abs(solve_slice(kspace)), abs(ifft(kspace[0]))) < 0.01


@pytest.mark.parametrize("partial_axis", [-3, -2])
@pytest.mark.parametrize("coil_count", [1, 2])
def test_volume_has_less_error_than_zero_filling(partial_axis, coil_count):
    plane = ifft(simulate_head_scan((48, 40), 1, 300).clean_kspace[0])
    volume = np.stack([plane * gain for gain in np.linspace(0.5, 1, 8)], axis=-1)  # z, y, x
    lines = Pattern(fraction=6 / 8).get_regular_lines(volume.shape[partial_axis])
    kspace = fft(volume, (0, 1, 2)) * lines.reshape(-1, *[1] * (-1 - partial_axis))
    maps = np.ones((coil_count, *volume.shape)) / np.sqrt(coil_count)
    image = zsdugp.reconstruct((kspace * maps)[None], maps=maps, settings=zsdugp.Settings(method="adaptive")).image[0]
    assert nrmse(image, volume) < 0.9 * nrmse(ifft(kspace, (0, 1, 2)), volume)


@pytest.mark.parametrize("shape", [(8, 8), (9, 200), (200, 9)])
def test_minimum_matrix_sizes_are_reconstructed(shape):
    scan = simulate_head_scan(shape, 2, 300)
    # Such grids have no empty space to measure the noise in.
    assert nrmse(abs(solve_slice(scan.kspace, noise=scan.noise)), rss(scan.kspace)) < 0.05


def test_progress_is_monotonic_and_reaches_one():
    fractions = []
    solve_slice(make_undersampled_kspace(), preset="best", progress=fractions.append)
    assert len(fractions) > 20
    assert np.diff(fractions).min() > -1e-9
    assert fractions[-1] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kspace: {"kspace": kspace[0, 0, 0, 0]}, r"shape \(80,\)"),
        (lambda kspace: {"kspace": abs(kspace)}, "is real"),
        (lambda kspace: {"kspace": kspace * np.nan}, "NaN"),
        (lambda kspace: {"kspace": kspace * 0}, "no acquired samples"),
        (lambda kspace: {"kspace": np.broadcast_to(np.complex64(1), (1, 1, 1, 5000, 5000))}, "4096"),
        (lambda kspace: {"kspace": np.fft.fftshift(simulate_head_scan().kspace, -1)[None, :, None]}, "centre it first"),
        (lambda kspace: {"mask": np.arange(96)[:, None] > 55}, "lack the centre"),
        (lambda kspace: {"mask": abs(np.arange(96)[:, None] - 48) > 8}, "lack the centre"),
        (lambda kspace: {"mask": np.ones(96, bool)}, "mask has shape"),
        (lambda kspace: {"mask": np.full((96, 80), 0.5)}, "other than 0 and 1"),
        (lambda kspace: {"maps": kspace[0, :4]}, "maps has shape"),
        (lambda kspace: {"calibration": kspace[0, :4]}, "calibration has shape"),
        (lambda kspace: {"calibration": kspace[0], "maps": kspace[0]}, "pass one"),
        (lambda kspace: {"noise": np.ones((100, 8))}, "noise has shape"),
        (lambda kspace: {"repeats": kspace}, "repeats has shape"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    kspace = make_undersampled_kspace()[None, :, None]
    with pytest.raises(zsdugp.InputError, match=message):
        zsdugp.reconstruct(**{"kspace": kspace} | change(kspace))


@pytest.mark.parametrize("coil_count", [1, 8])
def test_undersampling_with_no_calibration_is_refused(coil_count):
    with pytest.raises(zsdugp.CalibrationError, match="coil maps cannot be made"):
        solve_slice(simulate_head_scan(coil_count=coil_count).kspace * PATTERN.get_regular_lines(96)[:, None])


def test_acceleration_above_coil_count_logs_a_warning(caplog):
    solve_slice(make_undersampled_kspace(), "sense")
    assert not caplog.text
    solve_slice(simulate_head_scan(coil_count=1).kspace * Pattern(3, 1).embedded_lines(96)[:, None], "sense")
    assert "higher than the number of coils" in caplog.text


def test_a_missing_device_is_refused():
    with pytest.raises(zsdugp.DeviceError, match="cuda:63 is not available"):
        solve_slice(make_undersampled_kspace(), device="cuda:63")


@pytest.mark.parametrize("method", [method for method in METHODS if method != "paper"])
@pytest.mark.parametrize(
    ("coil_count", "partition_count", "contrast_count"), [(4, 1, 1), (1, 1, 1), (1, 6, 1), (4, 1, 5), (1, 1, 2)]
)
def test_methods_never_synchronise_with_or_leave_their_device(method, coil_count, partition_count, contrast_count):
    # Meta tensors hold no values, so any wait for the device raises, and so does mixing them with CPU tensors.
    class SameDevice(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            arrays = [argument for argument in args if isinstance(argument, torch.Tensor) and argument.ndim]
            assert len({array.device for array in arrays}) <= 1, function
            return function(*args, **(kwargs or {}))

    mask = torch.from_numpy(PATTERN.embedded_lines(96))[:, None].expand(contrast_count, partition_count, 96, 80)
    kspace = torch.empty(2, contrast_count, coil_count, partition_count, 96, 80, dtype=torch.complex64, device="meta")
    problem = Problem(kspace, mask, kspace[:, :1], kspace[:, :1, 0].real)
    if contrast_count == 5:
        problem = replace(problem, phase_contrasts=(0, 3, 4))
    with torch.no_grad(), SameDevice():
        if coil_count == 1:
            is_inlier, is_outlier_candidate = find_outliers(kspace[:, :, 0], mask)
            problem = replace(
                problem,
                sample_weights=is_inlier.float(),
                noise_realisation=kspace,
                is_outlier_candidate=is_outlier_candidate,
            )
        image = METHODS[method].solve(problem, zsdugp.Settings(preset="fast"), SolveContext()).image
    assert (image.shape, image.device.type) == ((2, contrast_count, partition_count, 96, 80), "meta")


def test_the_numerical_package_imports_no_file_format():
    program = "import sys, zsdugp.evaluation.comparison; print({'gadget', 'h5py', 'ismrmrd'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("method", ["zsdugp", "adaptive", "sense"])
def test_methods_use_the_injected_encoding_operator(method):
    class NegatedOperator(SenseOperator):
        def forward(self, image):
            return -super().forward(image)

        def adjoint(self, kspace):
            return -super().adjoint(kspace)

    mask = torch.from_numpy(PATTERN.embedded_lines(96))[:, None].expand(1, 1, 96, 80)
    kspace = torch.from_numpy(make_undersampled_kspace())[None, None, :, None] * 50
    maps = torch.from_numpy(simulate_coil_maps((96, 80), 8)).to(kspace.dtype)[None, None, :, None]
    problem = Problem(kspace, mask, maps, torch.zeros(1, 1, 1, 96, 80))
    negated = replace(problem, kspace=-kspace, make_encoding=NegatedOperator)
    with torch.no_grad():
        image, expected = (
            METHODS[method].solve(each, zsdugp.Settings(preset="fast"), SolveContext()).image
            for each in (negated, problem)
        )
    torch.testing.assert_close(image, expected)
