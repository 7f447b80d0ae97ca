"""Simultaneous multi-slice: error and slice leakage against split-slice GRAPPA, on sums of real slices.

    python benchmarks/multiband.py DIRECTORY [STACK ...]  # holds kspace/brain_*.npz and files/dwi_brain_pf68.h5

The exit status is 1 if the default method has more error or smoothed leakage than GRAPPA in any case.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import make_parser, report_targets
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter

import zsdugp
from gadget.assembly.assembler import assemble_frame
from gadget.assembly.sorting import sort_frames
from gadget.cli.inputs import read_input
from gadget.mrd.decoding import filter_acquisitions
from gadget.mrd.header import parse_header
from gadget.preprocessing.chain import preprocess_acquisitions
from zsdugp.backend.context import SolveContext
from zsdugp.backend.device import CPU
from zsdugp.data.kspace import KSpace
from zsdugp.data.problem import Problem
from zsdugp.data.validation import attach_caipi_shifts, attach_calibration, build_dense_kspace
from zsdugp.evaluation.metrics import find_object_mask
from zsdugp.execution import LocalExecutor
from zsdugp.series.reference import Reference, SliceState, VolumeSolver
from zsdugp.series.tracking import track_volume

# Slices of different scans, reduced to a common coil count and to a matrix of `SIZE`.
STACKS = {
    "12ch": (12, ["brain_t2_12ch_a", "brain_bssfp_4cycle_12ch", "brain_t1_15ch"]),
    "7ch": (7, ["brain_t1_8ch", "brain_t1_7ch", "brain_mprage_32ch"]),
}
EPI_STACK = "epi"  # three slices of one scan, with 8 coils
SIZE, REFERENCE_LINE_COUNT, SNR = 128, 32, 50
# (multiband factor, in-plane acceleration, partial Fourier fraction, CAIPI shift between adjacent slices in FOVs)
CASES = [(2, 1, 1, 1 / 2), (3, 1, 1, 1 / 3), (3, 1, 6 / 8, 1 / 3), (2, 2, 6 / 8, 1 / 4), (3, 2, 6 / 8, 1 / 6)]
KERNEL_SHAPES, TIKHONOV_WEIGHTS = [(3, 3), (3, 5), (5, 5), (5, 7), (7, 7)], 10.0 ** np.arange(-5, 1.1, 0.5)
# In pixels. A gain also scales a real slice's own noise, which no method can assign to it. Smoothing removes most.
LEAKAGE_SIGMAS = (1.5, 0)
SETTINGS, EXECUTOR = zsdugp.Settings(), LocalExecutor(CPU)

Reconstructor = Callable[[np.ndarray], np.ndarray]


def fft(image: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image, (-2, -1)), norm="ortho"), (-2, -1))


def ifft(kspace: np.ndarray) -> np.ndarray:
    return fft(kspace.conj()).conj()


def crop_centre(kspace: np.ndarray, line_count: int, column_count: int) -> np.ndarray:
    y, x = (size // 2 - count // 2 for size, count in zip(kspace.shape[-2:], (line_count, column_count), strict=True))
    return kspace[..., y : y + line_count, x : x + column_count]


def load_stack(directory: Path, name: str) -> np.ndarray:
    """Return fully sampled k-space (slice, coil, y, x), with the bright tissue of each slice at about 1."""
    if name == EPI_STACK:
        message, messages = read_input(directory / "files/dwi_brain_pf68.h5")
        header, settings = parse_header(message.body), zsdugp.Settings()
        frames = sort_frames(header, preprocess_acquisitions(message.body, filter_acquisitions(messages), settings))
        lines = [assemble_frame(frame, header, settings).lines for frame in frames[:3]]
        slices = [each.to_dense([1, 48, 96])[0][0, :, 0].numpy() for each in lines]  # the symmetric band at b = 0
    else:
        coil_count, names = STACKS[name]
        slices = [crop_centre(np.load(directory / f"kspace/{each}.npz")["kspace"][0], SIZE, SIZE) for each in names]
        slices = [kspace[np.linspace(0, len(kspace) - 1, coil_count).round().astype(int)] for kspace in slices]
    return np.stack([kspace / np.quantile(np.linalg.norm(ifft(kspace), axis=0), 0.95) for kspace in slices])


def make_noise(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j] / (2**0.5 * SNR)


def extract_patches(kspace: np.ndarray, shape: tuple[int, int], step: int, is_padded: bool) -> np.ndarray:
    """Return the patches (y, x, coil * kernel) of `kspace` (coil, y, x), from lines that are `step` apart."""
    radii = shape[0] // 2 * step, shape[1] // 2
    padded = np.pad(kspace, [(0, 0), *[(radius * is_padded,) * 2 for radius in radii]])
    patches = sliding_window_view(padded, [2 * radius + 1 for radius in radii], (1, 2))[..., ::step, :]
    return np.moveaxis(patches, 0, 2).reshape(*patches.shape[1:3], -1)


def tune_kernel(
    training: np.ndarray, targets: np.ndarray, kspace: np.ndarray, expected: np.ndarray, rows: np.ndarray, step: int
) -> Reconstructor:
    """Return the GRAPPA operator whose kernel shape and Tikhonov weight give the least error against the truth.

    It is fitted to map each of `training` (example, coil, y, x) to its `targets` (example, output, y, x). It maps the
    `rows` of `kspace` (coil, y, x) to an estimate of `expected` (output, row, x).
    """
    candidates = []
    for shape in KERNEL_SHAPES:
        patches = [extract_patches(example, shape, step, False) for example in training]
        sources = np.reshape(patches, (-1, patches[0].shape[-1]))
        outputs = np.moveaxis(crop_centre(targets, *patches[0].shape[:2]), 1, -1).reshape(len(sources), -1)
        values, vectors = np.linalg.eigh(sources.conj().T @ sources)
        projected = vectors.conj().T @ (sources.conj().T @ outputs)
        patches = extract_patches(kspace.astype(np.complex64), shape, step, True)[rows]
        for weight in TIKHONOV_WEIGHTS:
            kernel = (vectors @ (projected / (values + weight * values.mean())[:, None])).astype(np.complex64)
            candidates.append((np.linalg.norm(patches @ kernel - np.moveaxis(expected, 0, -1)), shape, kernel))
    _, shape, kernel = min(candidates, key=lambda candidate: candidate[0])
    return lambda data: np.moveaxis(extract_patches(data, shape, step, True)[rows] @ kernel, -1, 0)


def tune_split_slice_grappa(
    collapsed: np.ndarray, reference: np.ndarray, slices: np.ndarray, phases: np.ndarray, rows: np.ndarray
) -> Reconstructor:
    """Return split-slice GRAPPA (Cauley et al., Magn Reson Med 2014; 72:93), followed by in-plane GRAPPA.

    It maps the `rows` of `collapsed` (coil, y, x) to k-space like the true `slices` (slice, coil, y, x), against which
    it is tuned. `reference` has their central lines, and `phases` (slice, 1, y, 1) shift them.
    """
    (slice_count, coil_count, line_count, column_count), step = slices.shape, rows[1] - rows[0]
    shifted = reference * crop_centre(phases, reference.shape[-2], 1)
    # Each slice must map to itself, and to zero in the other slices.
    targets = np.einsum("ij,icyx->ijcyx", np.eye(slice_count), shifted).reshape(slice_count, -1, *shifted.shape[2:])
    expected = np.concatenate((slices * phases)[:, :, rows])
    separate = tune_kernel(shifted, targets, collapsed, expected, rows, step)

    def separate_slices(kspace: np.ndarray) -> np.ndarray:
        separated = np.zeros_like(slices)
        separated[:, :, rows] = separate(kspace).reshape(slice_count, coil_count, -1, column_count)
        return separated * phases.conj()

    fills, separated = {}, separate_slices(collapsed)
    for index, offset in product(range(slice_count), range(1, step)):
        sources, lines = rows[rows + offset < line_count], reference[index, None]
        training = lines[:, :, :-offset], lines[:, :, offset:]
        fill = tune_kernel(*training, separated[index], slices[index][:, sources + offset], sources, step)
        fills[index, offset] = sources + offset, fill

    def reconstruct_kspace(kspace: np.ndarray) -> np.ndarray:
        separated = separate_slices(kspace)
        filled = separated.copy()
        for (index, _), (missing_rows, fill) in fills.items():
            filled[index][:, missing_rows] = fill(separated[index])
        return filled

    return reconstruct_kspace


def measure_case(slices: np.ndarray, acceleration: int, fraction: float, shift: float) -> dict[str, np.ndarray]:
    """Return each method's magnitude NRMSE, and its whole-slice and focal leakage with each of `LEAKAGE_SIGMAS`."""
    slice_count, _, line_count, column_count = slices.shape
    offsets, shifts = np.arange(line_count) - line_count // 2, shift * np.arange(slice_count)
    phases = np.exp(-2j * np.pi * np.outer(shifts, offsets))[:, None, :, None]
    is_acquired = (offsets % acceleration == 0) & (offsets >= (0.5 - fraction) * line_count)
    reference = crop_centre(slices + make_noise(slices.shape, 1), REFERENCE_LINE_COUNT, column_count)
    truth = np.linalg.norm(ifft(slices), axis=1)
    in_object = find_object_mask(truth)

    def collapse_slices(gain: np.ndarray | float) -> np.ndarray:
        changed = np.concatenate([fft(ifft(slices[:1]) * gain), slices[1:]])
        return ((changed * phases).sum(0) + make_noise(slices.shape[1:], 0)) * is_acquired[:, None]

    def build_kspace(samples: np.ndarray) -> KSpace:
        kspace = build_dense_kspace(samples[None, :, None], None, SETTINGS)
        return attach_caipi_shifts(attach_calibration(kspace, (), reference[:, :, None], *[None] * 3), shifts, SETTINGS)

    def compute_scores(images: list[np.ndarray]) -> np.ndarray:
        image, *changed = (abs(each).reshape(truth.shape) * in_object for each in images)
        changes = [gaussian_filter(each - image, (0, sigma, sigma)) for sigma in LEAKAGE_SIGMAS for each in changed]
        error = np.linalg.norm((image - truth)[in_object]) / np.linalg.norm(truth[in_object])
        return np.array([error, *(np.linalg.norm(change[1:]) / np.linalg.norm(change[0]) for change in changes)])

    # Leakage is the change of the other slices, relative to that of the first, when its signal rises by 10%
    # everywhere or in squares of 4x4 pixels. Every method keeps the calibration of the unchanged scan.
    squares = np.outer(*(np.arange(size) % 16 < 4 for size in (line_count, column_count)))
    inputs = [collapse_slices(gain) for gain in (1, 1.1, 1 + 0.1 * squares)]
    grappa = tune_split_slice_grappa(inputs[0], reference, slices, phases, np.flatnonzero(is_acquired))
    separated = list(map(grappa, inputs))
    scores = {"grappa": compute_scores([np.linalg.norm(ifft(kspace), axis=1) for kspace in separated])}
    pocs = zsdugp.reconstruct(separated[0][:, None, :, None], None, reference[:, :, None], method="pocs").image
    scores["grappa"][0] = min(scores["grappa"][0], *compute_scores([pocs]))

    kspaces, solver = list(map(build_kspace, inputs)), VolumeSolver(SETTINGS, None, EXECUTOR, SolveContext())
    first = solver.solve(kspaces[0], [None])
    solver = replace(solver, prior=replace(first.prior, is_fitted_to_scan=True))
    # A solve with a retained calibration leaves the texture to its caller, but these must match the first.
    with patch(
        "zsdugp.calibration.slice_model.Problem", lambda *arrays, prior, is_final: Problem(*arrays, prior=prior)
    ):
        results = [first, *(solver.solve(kspace, first.models) for kspace in kspaces[1:])]
    scores["zsdugp"] = compute_scores([result.image.numpy() for result in results])
    reference_volume = Reference.from_model(first.models[0], kspaces[0])
    results = [track_volume([SliceState(reference_volume)], kspace, solver) for kspace in kspaces]
    return scores | {"series": compute_scores([result.image.numpy() for result in results])}


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("stacks", nargs="*", default=[*STACKS, EPI_STACK])
    arguments, is_met = parser.parse_args(), True
    print("In %: NRMSE, whole-slice and focal leakage after smoothing, and both without it")
    for name in arguments.stacks:
        slices = load_stack(arguments.directory, name)
        for factor, acceleration, fraction, shift in CASES:
            if 2 * factor * acceleration > slices.shape[1] + 1:
                continue
            results = measure_case(slices[[0, 2]] if factor == 2 else slices, acceleration, fraction, shift)
            columns = [
                f"{method} {' '.join(f'{100 * value:5.2f}' for value in row)}" for method, row in results.items()
            ]
            print(f"{name:5} MB {factor} R {acceleration} PF {fraction:4}", *columns, sep=" | ", flush=True)
            is_met &= bool((results["zsdugp"] < results["grappa"])[:3].all())
    return report_targets(is_met)


if __name__ == "__main__":
    sys.exit(main())
