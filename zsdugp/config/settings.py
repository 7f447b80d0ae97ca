"""Every setting, once: its type, range, default and help."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from zsdugp.config.limits import MAX_MATRIX, MAX_SAMPLES
from zsdugp.config.methods import DEFAULT_METHOD, METHODS, Method
from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL, TRAIN_COUNT, QalasProtocol
from zsdugp.errors import InputError, SettingsError

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]
Preset = Literal["fast", "balanced", "best"]
SettingsT = TypeVar("SettingsT", bound="Settings")
_MAX_YAML_BYTES = 2**16


def _make_timing_field(description: str) -> Any:
    return Field(default=0, ge=0, le=10**5, description=f"QALAS: {description}.")


class Settings(BaseModel):
    """Immutable, validated settings, as keywords with the names of the command line's. The defaults suit every scan.

    >>> Settings(method="adaptive").preset
    'balanced'
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    method: MethodName = Field(default=DEFAULT_METHOD, description="Reconstruction method.")
    preset: Preset = Field(default="balanced", description="Time spent by the zsdugp, adaptive and sense methods.")
    smoothing: float = Field(
        default=1.0, ge=0.2, le=4, description="zsdugp, adaptive: 0.2 keeps the noise, and 4 denoises fully."
    )
    matrix: str = Field(
        default="auto",
        pattern=r"^(auto|[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2})$",
        description="auto, or the size to interpolate to, as 256x256 or 256x256x40 (readout, phase, partition).",
    )
    acquired_fraction: float = Field(
        default=1.0,
        gt=0.5,
        le=1,
        description="If a console has filled k-space: the fraction of partitions (2D: lines) that it measured.",
    )
    filled_side: Literal["late", "early"] = Field(default="late", description="The side that such a console filled.")
    emi_channels: str = Field(
        default="auto",
        pattern=r"^(auto|none|[0-9]{1,4}(, ?[0-9]{1,4})*)$",
        description="auto, none, or the EMI sense channels, counted from 0, as 1,2,3.",
    )
    independent_slices: bool = Field(
        default=False, description="Do not pool the noise, decay and symmetry of single-coil slices: true or false."
    )
    gibbs_suppression: bool = Field(default=False, description="Suppress Gibbs ringing: true or false.")
    device: str = Field(
        default="auto",
        pattern=r"^(auto|cpu|cuda(:(0|[1-9][0-9]?))?)$",
        description="auto (a GPU where there is one), cpu, cuda or cuda:N.",
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seed of the fit; the same seed gives the same image.")
    time_budget: float = Field(
        default=0, ge=0, description="Seconds after which the fit of a scan is shortened. 0 sets no limit."
    )
    max_coils: int = Field(default=16, ge=1, description="Larger arrays are compressed to this many virtual coils.")
    phase_window: int = Field(
        default=64, ge=2, description="Widest k-space window of the phase estimate in paper, vcc-sense, pocs, homodyne."
    )
    paper_rounds: int = Field(
        default=15, ge=1, description="paper: maximum number of alternations of image solve and training."
    )
    paper_steps: int = Field(default=1000, ge=1, description="paper: training steps in each round.")
    paper_lambda: float = Field(default=0.1, gt=0, description="paper: weight of the network's image.")
    paper_tolerance: float = Field(
        default=0.01, ge=0, lt=1, description="paper: stop when a round changes the image by less than this fraction."
    )
    qalas: Literal["auto", "published", "off"] = Field(
        default="auto",
        description="auto makes maps if settings or the header give QALAS timing. published fills in the rest.",
    )
    qalas_cycle_ms: float = _make_timing_field("the whole cycle")
    qalas_gap_ms: float = _make_timing_field("from the start of one train to that of the next")
    qalas_echoes: int = _make_timing_field("echoes in each train")
    qalas_echo_spacing_ms: float = _make_timing_field("between echoes")
    qalas_flip_deg: float = _make_timing_field("flip angle in the trains")
    qalas_t2_prep_ms: float = _make_timing_field("the whole T2 preparation, up to the first train")
    qalas_t2_decay_ms: float = _make_timing_field("its first part, with T2 decay")
    qalas_inversion_ms: float = _make_timing_field("the inversion pulse")
    qalas_inversion_delay_ms: float = _make_timing_field("from its end to the second train")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingsError(
                "; ".join(_describe_validation_error(detail, type(self)) for detail in error.errors())
            ) from None

    @field_validator("acquired_fraction", mode="before")
    @classmethod
    def _parse_ratio(cls, value: Any) -> Any:
        """Protocols state it as 5/8."""
        with suppress(ValueError, ArithmeticError):
            return float(Fraction(value)) if isinstance(value, str) and "/" in value else value
        return value

    @field_validator("matrix", mode="before")
    @classmethod
    def _format_shape(cls, value: Any) -> Any:
        """A tuple is an array shape, ([z,] y, x), whereas the text starts with the readout."""
        return "x".join(map(str, reversed(value))) if isinstance(value, tuple | list) else value

    @field_validator("emi_channels", mode="before")
    @classmethod
    def _join_channels(cls, value: Any) -> Any:
        return ",".join(map(str, value)) or "none" if isinstance(value, list | tuple | range) else value

    @property
    def method_record(self) -> Method:
        """The registry entry of `method`."""
        return METHODS[self.method]

    @property
    def pools_slices(self) -> bool:
        """Whether the 2D slices of a single-coil scan share their estimates."""
        return self.method_record.is_self_tuned and not self.independent_slices

    @property
    def qalas_protocol(self) -> QalasProtocol | None:
        """The sequence timing, or None unless the scan is treated as QALAS."""
        values = {name: value for name in vars(PUBLISHED_PROTOCOL) if (value := getattr(self, f"qalas_{name}"))}
        if self.qalas == "off" or (self.qalas == "auto" and not values):
            return None
        if self.qalas == "auto" and (
            missing := [f"qalas_{name}" for name in vars(PUBLISHED_PROTOCOL) if name not in values]
        ):
            raise SettingsError(
                f"QALAS maps also need {', '.join(missing)}; give them, or set qalas to published or to off"
            )
        return QalasProtocol(**(vars(PUBLISHED_PROTOCOL) | values))

    def check_contrasts(self, contrast_count: int) -> None:
        if self.qalas_protocol is not None and contrast_count != TRAIN_COUNT:
            raise InputError(
                f"QALAS has {TRAIN_COUNT} contrasts (idx.contrast), but the scan has {contrast_count}; set qalas to off"
            )

    def get_emi_channels(self, channel_count: int) -> tuple[int, ...] | None:
        """Return the sense channels that `emi_channels` names among `channel_count`, or None if it is auto."""
        if self.emi_channels in ("auto", "none"):
            return None if self.emi_channels == "auto" else ()
        channels = tuple(sorted({int(text) for text in self.emi_channels.split(",")}))
        if channels[-1] >= channel_count or len(channels) == channel_count:
            raise SettingsError(
                f"emi_channels is {self.emi_channels}, but the scan's channels are 0 to {channel_count - 1}; "
                "name only some of them, so that an imaging coil remains"
            )
        return channels

    def get_filled_lines(self, line_count: int) -> slice:
        """Return the lines that `acquired_fraction` excludes. It rounds down, as MaRGE's POCS does."""
        measured_count = max(int(line_count * self.acquired_fraction), line_count // 2 + 1)
        return slice(measured_count, None) if self.filled_side == "late" else slice(line_count - measured_count)

    def get_image_shape(self, grid: Sequence[int]) -> list[int]:
        """Return the image size (z, y, x) that `matrix` sets for a k-space `grid` (z, y, x)."""
        sizes = [] if self.matrix == "auto" else [int(size) for size in reversed(self.matrix.split("x"))]
        shape, scan_matrix = [*grid[: 3 - len(sizes)], *sizes], "x".join(str(size) for size in grid[::-1] if size > 1)
        if any(new < old or new > old == 1 for new, old in zip(shape, grid, strict=True)):
            raise SettingsError(
                f"the matrix {self.matrix} does not fit this scan's {scan_matrix}; give the readout first, "
                "no size below the scan's own, and partitions only for a 3D scan"
            )
        if max(shape) > MAX_MATRIX or math.prod(shape) > MAX_SAMPLES:
            raise SettingsError(f"matrix {self.matrix} exceeds {MAX_MATRIX} a side or {MAX_SAMPLES:,} voxels")
        return shape

    def replace(self: SettingsT, /, **changes: Any) -> SettingsT:
        """Return a validated copy with the settings in `changes` replaced."""
        return type(self)(**(self.model_dump(exclude_unset=True) | changes))

    @classmethod
    def from_yaml(cls: type[SettingsT], path: str | Path) -> SettingsT:
        """Read a file of `name: value` lines. Settings that it omits keep their defaults.

        Raises:
            SettingsError: `path` is unreadable or not YAML, or a setting is unknown or out of range.
        """
        try:
            with Path(path).open("rb") as file:
                if len(content := file.read(_MAX_YAML_BYTES + 1)) > _MAX_YAML_BYTES:
                    raise SettingsError(
                        f"it is larger than {_MAX_YAML_BYTES} bytes; give a file of `name: value` lines"
                    )
            values = yaml.load(content, _UniqueKeyLoader) or {}
            if not isinstance(values, dict):
                raise SettingsError("expected `name: value` lines, such as `preset: fast`")
            return cls(**values)
        except OSError as error:
            raise SettingsError(f"cannot read the settings file {path}: {error.strerror}") from None
        except SettingsError as error:
            raise SettingsError(f"{path}: {error}") from None
        except (yaml.YAMLError, RecursionError) as error:
            reason = " ".join(str(error).split())
            raise SettingsError(f"{path} is not valid YAML ({reason}); save `name: value` lines as UTF-8") from None


class _UniqueKeyLoader(yaml.BaseLoader):
    """Leaves values as text, since YAML would read 010 as 8 and `no` as 0. It refuses repeats and nesting."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise SettingsError("a name is a list or a mapping; write `name: value` lines")
            if not isinstance(value, yaml.ScalarNode):  # nested aliases can expand to any size
                raise SettingsError(f"{key.value[:60]} cannot be a list or a mapping; give it one value")
            if key.value in names:
                raise SettingsError(f"the setting {key.value!r} is given more than once; keep one")
            names.add(key.value)
        return super().construct_mapping(node, deep)


def _describe_validation_error(detail: Mapping[str, Any], model: type[Settings]) -> str:
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden":
        nearest = get_close_matches(name.lower(), model.model_fields, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"the settings are {', '.join(model.model_fields)}"
        return f"unknown setting {name!r}: {hint}"
    reason = detail["msg"].replace("Input should", "it should")
    if detail["type"] in ("string_pattern_mismatch", "string_type"):
        reason = f"use {model.model_fields[name].description}"
    return f"{name} cannot be {detail['input']!r}: {reason}"
