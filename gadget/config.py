"""The reconstruction's settings, extended by those for reading a scan and for a host's output."""

import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, field_validator

from zsdugp.config.settings import Settings
from zsdugp.errors import SettingsError

# A reconstruction holds about eight copies of its k-space grid.
BYTES_PER_DENSE_SAMPLE = 64
_EXTRA_SERIES_NAME = "(conventional|noise|phase|difference)"


class ScanSettings(Settings):
    centre_line: int = Field(
        default=0, ge=0, lt=2**16, description="The line counter at the centre of k-space. 0 detects it from the data."
    )
    centre_partition: int = Field(
        default=0,
        ge=0,
        lt=2**16,
        description="The partition counter at the centre of k-space. 0 detects it from the data.",
    )
    pixel_bandwidth_hz: float = Field(
        default=0, ge=0, description="B0 correction: the bandwidth per acquired pixel. 0 takes it from the scan."
    )
    b0_shift_us: float = Field(default=0, description="B0 correction: the readout delay of the --b0-scan.")
    volume_memory_gb: float = Field(
        default=2.0,
        gt=0,
        description="A multi-coil volume that needs more memory, in GB, is solved a few planes at a time.",
    )
    streaming: bool = Field(
        default=True, description="Reconstruct and release each repetition as soon as it is complete: true or false."
    )
    independent_volumes: bool = Field(
        default=False,
        description="Solve each volume of a diffusion scan or a long series without the others: true or false.",
    )
    ghost_refinement: bool = Field(
        default=True, description="Fit the EPI ghost that the navigators leave to the image data: true or false."
    )
    intensity_correction: Literal["auto", "image", "off"] = Field(
        default="auto",
        description="Removes the shading of the receive coils. auto needs a body-coil prescan; image needs none.",
    )
    extra_series: str = Field(
        default="none",
        pattern=f"^(none|{_EXTRA_SERIES_NAME}(,{_EXTRA_SERIES_NAME})*)$",
        description="none, or any of conventional, noise, phase and difference, separated by commas.",
    )

    @field_validator("extra_series", mode="before")
    @classmethod
    def _strip_names(cls, value: Any) -> Any:
        return ",".join(map(str.strip, value.split(","))) or "none" if isinstance(value, str) else value

    @property
    def extra_series_names(self) -> list[str]:
        """The distinct names in `extra_series`."""
        return [] if self.extra_series == "none" else list(dict.fromkeys(self.extra_series.split(",")))

    @classmethod
    def from_settings(cls, settings: Settings) -> "ScanSettings":
        """Return `settings` as this class, with defaults for the additional fields."""
        return settings if isinstance(settings, cls) else cls(**settings.model_dump(exclude_unset=True))

    @property
    def max_dense_sample_count(self) -> int:
        return int(self.volume_memory_gb * 1e9 / BYTES_PER_DENSE_SAMPLE)


class HostSettings(ScanSettings):
    preview: bool = Field(default=True, description="Send a fast SENSE series before the final one: true or false.")
    pixels: Literal["float", "complex", "integer"] = Field(
        default="float", description="Integers share one scale in a series; the other types are in the input's units."
    )
    split_volumes: bool = Field(
        default=False, description="Send a 3D image as 2D images, each with its own position: true or false."
    )

    def with_parameters(self, parameters: Iterable[tuple[str, Any]]) -> "HostSettings":
        """Apply a client's (name, value) `parameters`. Names may be camelCase, since OpenRecon forbids underscores."""
        changes: dict[str, Any] = {}
        for name, value in parameters:
            name = re.sub(r"(?<=[a-z0-9])[A-Z]", lambda capital: "_" + capital[0].lower(), name.strip()[:60])
            if name in changes:
                raise SettingsError(f"the setting {name!r} is given more than once; keep one")
            changes[name] = str(value).strip()[:60]
        changed = self.replace(**changes)
        if self.device not in ("auto", changed.device):
            raise SettingsError(f"this server runs on the device {self.device}; omit the setting device")
        return changed
