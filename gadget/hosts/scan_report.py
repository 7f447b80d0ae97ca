"""The facts and timings of one scan, for its log line and the metrics. They include no patient details."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gadget.config import ScanSettings
from gadget.mrd.header import Header, parse_header
from zsdugp.errors import InputError

if TYPE_CHECKING:
    from gadget.assembly.frames import Frame
    from gadget.pipeline import ScanRequest

_MAX_PROTOCOL_LENGTH = 64


@dataclass
class ScanReport:
    """Times are values of `time.monotonic`. A fact that a failed scan has not reached is absent."""

    start_time: float = field(default_factory=time.monotonic)
    input_end_time: float | None = None
    first_image_time: float | None = None  # of any series
    image_count: int = 0  # of the final series
    error: str | None = None
    facts: dict[str, object] = field(default_factory=dict)

    def add_protocol(self, header_xml: bytes) -> None:
        """Record the protocol name in `header_xml` as JSON, which escapes quotes, line breaks and terminal controls."""
        with suppress(InputError):  # the pipeline reports it
            self.facts["protocol"] = json.dumps(parse_header(header_xml).protocol_name[:_MAX_PROTOCOL_LENGTH])

    def add_request(self, request: ScanRequest) -> None:
        """Record the method and device of `request`."""
        settings = request.settings
        self.facts |= {"method": settings.method, "preset": settings.preset, "device": request.executor.local_device}

    def add_frames(self, header: Header, frames: list[Frame], settings: ScanSettings) -> None:
        """Record the matrix, coils and sampling of the first `frames` of the scan with `header` and `settings`."""
        from gadget.assembly.summary import describe_series

        if "matrix" not in self.facts:
            series = describe_series(header, frames, settings)[0]
            sampling = series["sampling"][0]
            self.facts |= {
                "matrix": "x".join(map(str, series["encoded_matrix"])),
                "coils": series["n_coils"],
                "acceleration": sampling["acceleration"],
                "partial_fourier": "x".join(f"{sampling[axis]['fraction']:.3g}" for axis in "xyz" if axis in sampling),
            }

    def compute_timings(self) -> dict[str, float]:
        """Return the seconds until now as `total_s`, and the intervals that have ended."""
        now = time.monotonic()
        timings = {"total_s": now - self.start_time}
        if self.first_image_time is not None:
            timings["first_image_s"] = self.first_image_time - self.start_time
        if self.input_end_time is not None:
            timings |= {"receive_s": self.input_end_time - self.start_time, "latency_s": now - self.input_end_time}
        return timings

    def format_line(self) -> str:
        """Return the outcome, followed by `name=value` pairs."""
        timings = self.compute_timings()
        line = f"{self.image_count} image{'s' * (self.image_count != 1)} in {timings.pop('total_s'):.1f} s"
        pairs = self.facts | {name: f"{seconds:.2f}" for name, seconds in timings.items()}
        if self.error is not None:
            line, pairs["error"] = f"failed after {line}", json.dumps(self.error)
        return f"{line}; {' '.join(f'{name}={value}' for name, value in pairs.items())}"
