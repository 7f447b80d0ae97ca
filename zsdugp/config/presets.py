"""How much work each preset does."""

from dataclasses import dataclass

from zsdugp.config.settings import Preset


@dataclass(frozen=True)
class Schedule:
    reweighting_count: int  # of the method adaptive
    iteration_count: int  # of conjugate gradients, in each cascade of the method zsdugp
    fit_step_count: int  # of the zero-shot fit
    averages_mirror: bool = False  # whether the solve of the mirrored scan is averaged in
    averages_joint_prior: bool = True  # whether single-coil contrasts are averaged with the estimate of adaptive
    fits_single_images: bool = False  # 2D scans with one coil and one contrast, where the fit gains under 0.1%


SCHEDULES: dict[Preset, Schedule] = {
    "fast": Schedule(reweighting_count=6, iteration_count=3, fit_step_count=0, averages_joint_prior=False),
    "balanced": Schedule(reweighting_count=9, iteration_count=4, fit_step_count=8),
    "best": Schedule(
        reweighting_count=14, iteration_count=6, fit_step_count=32, averages_mirror=True, fits_single_images=True
    ),
}
# For progress and the time budget: the zero-shot fit takes about as long as the solves of this many slices.
FIT_COST = 4
