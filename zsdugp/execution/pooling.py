"""A first pass over the slices of a single-coil scan, which pools their noise level, decay and symmetry confidence."""

from dataclasses import dataclass, replace

import torch

from zsdugp.backend.context import SolveContext
from zsdugp.calibration.normalisation import normalise_kspace
from zsdugp.calibration.preparation import calibrate_batch
from zsdugp.config.settings import Settings
from zsdugp.data.kspace import KSpace
from zsdugp.data.pooled import PooledEstimates
from zsdugp.methods.single_coil.model import SignalModel
from zsdugp.methods.single_coil.symmetry import estimate_symmetry_confidence


@dataclass(frozen=True)
class PoolingConstants:
    """All values are empirical, and dimensionless."""

    max_slice_count: int = 6  # that are sampled, which bounds the time
    # Signal raises the noise estimate of a bright slice. Beyond this ratio, the slices are taken as separate scans.
    max_noise_ratio: float = 3.0


CONSTANTS = PoolingConstants()


def pool_slices(kspace: KSpace, settings: Settings, context: SolveContext) -> KSpace:
    """Return `kspace` with its pooled estimates, if it is a stack of single-coil 2D slices of one scan."""
    slice_count, _, coil_count, depth, *_ = kspace.shape
    if slice_count == 1 or coil_count > 1 or depth > 1 or not settings.pools_slices:
        return kspace
    if len(kspace.group_slices_by_mask()) > 1 or not kspace.mask[0].flatten(1).any(1).all():
        return kspace
    count = min(slice_count, CONSTANTS.max_slice_count)
    # On the CPU, so that the estimates depend on neither the device nor the workers.
    batch, scale = normalise_kspace(
        kspace.select_slices([(2 * i + 1) * slice_count // (2 * count) for i in range(count)])
    )
    problem, output_mapping = calibrate_batch(batch, settings, list(kspace.shape[-3:]), None)
    noise_std = output_mapping.noise_std * scale
    if not noise_std.max() < CONSTANTS.max_noise_ratio * noise_std.min():
        return kspace
    model = SignalModel.from_problem(problem)
    confidence = estimate_symmetry_confidence(model, settings, context.select_range(0, 0)).global_factor
    weights = model.signal_power / model.signal_power.sum(0)
    estimates: list[tuple[int | str, torch.Tensor]] = [*model.decay_slopes.items(), ("confidence", confidence)]
    values = {key: (weights * estimate).sum(0) for key, estimate in estimates}
    # One sample of the pooled level acts as a noise scan, which caps the estimate of a slice that tissue fills.
    noise = noise_std.median().to(torch.complex64).expand(slice_count, 1, 1) if kspace.noise is None else kspace.noise
    return replace(kspace, noise=noise, pooled=PooledEstimates(model.signal_power.mean(0), values))
