"""The paper's second experiment, on a simulated head: 208x208x176, 32 coils, five contrasts, 16.3x.

    python benchmarks/qalas.py plane     # error compared with BART, T1 and T2, and cost
    python benchmarks/qalas.py volume    # time and memory of the whole volume, with the fast preset

The exit status is 1 if a target is missed.
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from common import MEASURE_MEMORY, make_parser, measure_median_seconds
from peers import run_bart, run_pics

import zsdugp
from gadget.mrd.encoding import encode_stream
from gadget.sources.simulated import simulate_qalas_acquisitions, simulate_qalas_header
from zsdugp.operators.fourier import to_kspace
from zsdugp.simulation.qalas import SHAPE, VOXEL_MM, paper_masks, simulate_qalas_lines, simulate_qalas_plane

PLANE_COUNT = 208
LLR_WEIGHTS = (0.001, 0.002, 0.003, 0.005)


def check_limit(name: str, value: float, limit: float) -> bool:
    print(f"  {name:46} {value:6.3f}, at most {limit:g}  {'ok' if value <= limit else 'MISSED'}", flush=True)
    return value <= limit


def measure_plane(seed: int) -> bool:
    simulated, settings = simulate_qalas_plane(seed=seed), zsdugp.Settings(qalas="published", device="cpu")
    kspace, noise = (simulated.kspace * paper_masks()[:, None])[:, :, None], simulated.noise
    result = zsdugp.reconstruct(kspace, noise=noise, settings=settings)
    separate = zsdugp.reconstruct(kspace[:, None], noise=noise, settings=settings.replace(qalas="off"))
    joint_nrmse = simulated.compute_nrmse(result.image[:, 0])
    separate_nrmse = simulated.compute_nrmse(separate.image[:, 0, 0])

    maps, llr = run_bart("ecalib -m1 -r16", kspace[-1:, :, 0]), {}
    for weight in LLR_WEIGHTS:
        image = abs(run_pics(kspace[:, :, 0], maps, f"L:3:3:{weight}", 200))
        llr[weight] = simulated.compute_nrmse(image * np.vdot(image, simulated.truth) / np.vdot(image, image))
    print(f"simulated NRMSE: joint {joint_nrmse:.4f}, contrast by contrast {separate_nrmse:.4f}")
    print("BART's locally low rank by weight:", ", ".join(f"{weight:g}: {error:.4f}" for weight, error in llr.items()))

    qalas_maps = zsdugp.match_qalas(result.image, settings, noise_std=result.noise_std)
    joint = measure_median_seconds(lambda: zsdugp.reconstruct(kspace, noise=noise, settings=settings))
    single = measure_median_seconds(
        lambda: zsdugp.reconstruct(kspace[-1:], noise=noise, settings=settings.replace(qalas="off"))
    )
    results = [
        check_limit("NRMSE over BART's best", joint_nrmse / min(llr.values()), 0.8),
        check_limit("NRMSE over contrast by contrast", joint_nrmse / separate_nrmse, 0.8),
        check_limit(f"time over one contrast's ({joint:.1f} s, {single:.1f} s)", joint / single, 3),
    ]
    for name, median in simulated.compute_medians(qalas_maps.t1_ms[0], qalas_maps.t2_ms[0]).items():
        label = f"{name}, % error ({median['found']:.0f} for {median['true']:.0f})"
        results.append(check_limit(label, 100 * abs(median["found"] / median["true"] - 1), 3))
    return all(results)


def write_volume(scan: Path) -> None:
    masks = paper_masks()
    heights = np.linspace(-1, 1, PLANE_COUNT, endpoint=False)
    with get_context("spawn").Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        profiles, noises = zip(*pool.map(partial(simulate_qalas_lines, masks), heights[:, None]), strict=True)
    lines, noise = to_kspace(torch.from_numpy(np.concatenate(profiles, -1)), (-1,)).numpy(), noises[-1]
    with scan.open("wb") as file:
        header = simulate_qalas_header((*SHAPE, PLANE_COUNT), VOXEL_MM)
        file.writelines(encode_stream(header, simulate_qalas_acquisitions(lines, masks, noise)))


def measure_volume(directory: Path, options: list[str]) -> bool:
    scan = directory / "qalas.bin"
    if not scan.exists():
        write_volume(scan)
    command = ["zsdugp", "recon", scan.name, "-o", "qalas.nii", "--preset", "fast", *options]
    start_time = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *command], cwd=directory))
    print(f"simulated volume with its maps: {(time.perf_counter() - start_time) / 60:.1f} minutes")
    return check_limit("peak memory, GB", peak / 1e9, 8)


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("job", choices=("plane", "volume"))
    parser.add_argument("--seed", type=int, default=0, help="seed of the simulated head")
    parser.add_argument("--keep", type=Path, help="output directory of the volume; existing raw data are reused")
    options, recon_options = parser.parse_known_args()
    if options.job == "plane":
        return 0 if measure_plane(options.seed) else 1
    with tempfile.TemporaryDirectory() as directory:
        return 0 if measure_volume(options.keep or Path(directory), recon_options) else 1


if __name__ == "__main__":
    sys.exit(main())
