"""Partial Fourier MRI reconstruction: arrays in, arrays out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zsdugp.config.settings import Settings
from zsdugp.errors import CalibrationError, ClusterError, DeviceError, InputError, SettingsError, ZsdugpError

if TYPE_CHECKING:
    from zsdugp.data.result import Result
    from zsdugp.distortion.correction import correct_distortion
    from zsdugp.distortion.estimation import estimate_b0_map
    from zsdugp.execution.cluster import Cluster
    from zsdugp.networks.prior import Prior
    from zsdugp.qalas.matching import QalasMaps, match_qalas
    from zsdugp.reconstruction import reconstruct

__version__ = "0.12.0"
__all__ = [
    "CalibrationError",
    "Cluster",
    "ClusterError",
    "DeviceError",
    "InputError",
    "Prior",
    "QalasMaps",
    "Result",
    "Settings",
    "SettingsError",
    "ZsdugpError",
    "correct_distortion",
    "estimate_b0_map",
    "match_qalas",
    "reconstruct",
]
# These are imported on first use, since torch takes over a second to import.
_LAZY_MODULES = {
    "Cluster": "execution.cluster",
    "Prior": "networks.prior",
    "QalasMaps": "qalas.matching",
    "Result": "data.result",
    "correct_distortion": "distortion.correction",
    "estimate_b0_map": "distortion.estimation",
    "match_qalas": "qalas.matching",
    "reconstruct": "reconstruction",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(import_module(f"zsdugp.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module 'zsdugp' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
