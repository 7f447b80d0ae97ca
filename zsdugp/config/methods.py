"""The registry of reconstruction methods. Other code tests a method's capabilities, never its name."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Method:
    """A reconstruction method and its capabilities."""

    module: str  # defines `solve(problem, settings, context) -> Solution`; imported on first use, since it needs torch
    # It sets its regularisation from the noise level. Such a method obeys `smoothing`, rejects spikes, solves similar
    # contrasts jointly, runs on several threads, and falls back to SENSE if it contradicts the data.
    is_self_tuned: bool = False
    uses_prior: bool = False  # it starts from saved network weights and returns them
    is_uncorrected: bool = False  # a baseline: no correction of averages, and no check against the data
    supports_volumes: bool = True  # otherwise single-coil volumes are cut into planes too
    is_slow: bool = False  # `demo` and `evaluate` run it only on request
    # For a volume with no complete axis: the method that restores the last axis, if not this one.
    restoration_method: str | None = None

    @property
    def solve(self) -> Callable[..., Any]:
        return resolve_name(f"{self.module}:solve")


# Roughly in order of increasing error.
METHODS: dict[str, Method] = {
    "zsdugp": Method("zsdugp.methods.zs_dugp", is_self_tuned=True, uses_prior=True, restoration_method="adaptive"),
    "paper": Method("zsdugp.methods.paper", supports_volumes=False, is_slow=True, restoration_method="vcc-sense"),
    "adaptive": Method("zsdugp.methods.adaptive", is_self_tuned=True),
    "vcc-sense": Method("zsdugp.methods.vcc_sense"),
    "sense": Method("zsdugp.methods.sense"),
    "pocs": Method("zsdugp.methods.pocs"),
    "homodyne": Method("zsdugp.methods.homodyne"),
    "zero-fill": Method("zsdugp.methods.zero_fill", is_uncorrected=True),
}
DEFAULT_METHOD = next(iter(METHODS))
