"""The reconstruction of one scan from an input path to an output path."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import zsdugp
from gadget.cli.console import show_progress
from gadget.cli.descriptions import format_headline
from gadget.cli.inputs import AuxiliaryPaths, read_input
from gadget.cli.store import store_directory
from gadget.config import ScanSettings
from gadget.mrd.protocol import Message
from gadget.sinks.pacs import PacsClient
from gadget.sinks.registry import OutputFormat
from zsdugp.config.limits import get_physical_memory_bytes
from zsdugp.errors import OutputError

if TYPE_CHECKING:
    from ismrmrd import Image

    from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
    from gadget.assembly.frames import Frame
    from gadget.mrd.header import Header
    from gadget.sources.acquisition_queue import AcquisitionQueue
    from gadget.sources.statistics import AcquisitionStatistics

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The arguments of one reconstruction."""

    input_path: Path
    output_path: Path
    settings: zsdugp.Settings
    format_name: str | None = None  # None selects the format by suffix
    auxiliary_paths: AuxiliaryPaths = field(default_factory=AuxiliaryPaths)
    keep_complex: bool = False
    quiet: bool = False
    other_input_paths: Sequence[Path] = ()  # all scans of the same command, which must not be overwritten
    prior_output_path: Path | None = None
    replaces_other_scans: bool = False  # the output of another scan may be overwritten
    on_image: Callable[[Image], None] | None = None
    pacs_client: PacsClient | None = None  # receives the DICOM output once it is written

    def reconstruct_scan(self, cluster: zsdugp.Cluster | None = None) -> None:
        """Read, reconstruct and write the scan, on `cluster` if given."""
        self.load_inputs().write_outputs(cluster)

    def load_inputs(self, on_timeout: Callable[[], None] | None = None) -> LoadedJob:
        """Validate the output paths and open the inputs. `on_timeout` is called if reading a corrupt file hangs."""
        from gadget.mrd.decoding import filter_acquisitions
        from gadget.mrd.scan_settings import parse_header_with_settings
        from gadget.preprocessing.chain import preprocess_acquisitions
        from gadget.sinks.checks import check_output
        from gadget.sources.acquisition_queue import AcquisitionQueue
        from gadget.sources.statistics import AcquisitionStatistics

        start_time = time.perf_counter()
        output_format = check_output(self.output_path, self._protected_paths, self.format_name, self.keep_complex)
        message, data = read_input(self.input_path, on_timeout=on_timeout)
        statistics = AcquisitionStatistics()
        acquisitions = data if isinstance(data, list) else filter_acquisitions(data)
        queue = AcquisitionQueue(preprocess_acquisitions(message.body, statistics.observe(acquisitions), self.settings))
        header, settings = parse_header_with_settings(message.body, self.settings)
        outputs = [self.output_path, *self._check_series_paths(output_format, settings)]
        auxiliary_inputs = self.auxiliary_paths.read_inputs(settings)
        return LoadedJob(self, start_time, output_format, outputs, message, header, queue, statistics, auxiliary_inputs)

    @property
    def _protected_paths(self) -> list[Path]:
        return [self.input_path, *self.other_input_paths, *self.auxiliary_paths.paths]

    def _check_series_paths(self, output_format: OutputFormat, settings: ScanSettings) -> list[Path]:
        """Validate and return the paths of the separate files of quantitative maps and extra series."""
        from gadget.sinks.checks import check_output
        from gadget.sinks.writers import get_extra_series_paths, get_map_paths

        paths = list(dict.fromkeys(get_map_paths(self.output_path, output_format).values()))
        paths = paths if settings.qalas_protocol else []
        paths += get_extra_series_paths(self.output_path, output_format, settings.extra_series_names).values()
        other_names = {f"{other.stem}{output_format.suffixes[0]}".lower() for other in self.other_input_paths}
        for path in paths:
            check_output(path, self._protected_paths, output_format.name)
            if path.name.lower() in other_names:
                raise OutputError(f"a series and another scan would both be written to {path.name}; rename that scan")
        return paths


@dataclass(frozen=True)
class LoadedJob:
    """A job whose inputs are loaded or still streaming in. Any thread may complete it."""

    job: Job
    start_time: float  # of `time.perf_counter`
    output_format: OutputFormat
    output_paths: list[Path]
    header_message: Message
    header: Header
    queue: AcquisitionQueue
    statistics: AcquisitionStatistics
    auxiliary_inputs: AuxiliaryInputs

    def write_outputs(self, cluster: zsdugp.Cluster | None) -> None:
        """Reconstruct the scan, on `cluster` if given, and write its images."""
        try:
            self._run_pipeline(cluster)
        except Exception as error:
            if not self._can_retry_without_streaming(error):
                raise
        else:
            return
        settings = ScanSettings.from_settings(self.job.settings).replace(streaming=False)
        replace(self.job, settings=settings).reconstruct_scan(cluster)

    def _can_retry_without_streaming(self, error: Exception) -> bool:
        """Return whether a readout arrived for a released repetition, and neither input nor output is a pipe."""
        from gadget.assembly.sorting import LateReadoutError
        from gadget.sinks.checks import is_pipe

        return isinstance(error, LateReadoutError) and not any(
            map(is_pipe, (self.job.input_path, self.job.output_path))
        )

    def _run_pipeline(self, cluster: zsdugp.Cluster | None) -> None:
        import numpy as np

        from gadget.assembly.summary import describe_series
        from gadget.pipeline import ScanRequest, reconstruct_scan
        from gadget.sinks.checks import check_layout
        from gadget.sinks.fingerprint import ScanIdentity
        from gadget.sinks.priors import open_prior_writer
        from gadget.sinks.series import make_blank_series
        from gadget.sinks.writers import open_writer
        from zsdugp.backend.context import Progress, SolveContext

        job = self.job
        descriptions: dict[int, dict[str, Any]] = {}  # by encoding space
        counters: dict[tuple[int, str], set[int]] = defaultdict(set)  # by encoding space and name

        def check_frames(frames: list[Frame], settings: ScanSettings) -> None:
            if not counters:  # later segments are checked when the output is written
                writer.check_target()
                check_layout(self.output_format, make_blank_series(frames, settings))
            if not job.quiet and (new_frames := [frame for frame in frames if frame.key.space not in descriptions]):
                spaces = sorted({frame.key.space for frame in new_frames})
                descriptions.update(zip(spaces, describe_series(self.header, new_frames, settings), strict=True))
            for frame, name in product(frames, ("slice", "repetition", "phase", "set")):
                counters[frame.key.space, name].add(getattr(frame.key, name))

        with ExitStack() as stack:
            stack.callback(self.queue.drain, 0)
            keep_prior = None
            if job.prior_output_path is not None:
                prior_writer = open_prior_writer(job.prior_output_path, job.settings, self.output_paths)
                keep_prior = stack.enter_context(prior_writer)
            writer = stack.enter_context(
                open_writer(
                    job.output_path,
                    self.output_format,
                    ScanIdentity(job.input_path, self.header_message, self.statistics),
                    keeps_partial_output=lambda error: not self._can_retry_without_streaming(error),
                    replaces_other_scans=job.replaces_other_scans,
                )
            )
            stack.callback(self.queue.drain, 0)  # a program may send the rest of the input before it reads the output
            is_quiet = job.quiet or bool(cluster and job.other_input_paths)
            request = ScanRequest.from_xml(
                self.header_message.body,
                job.settings,
                dtype=np.complex64 if job.keep_complex else np.float32,
                context=SolveContext(Progress(stack.enter_context(show_progress("Reconstructing", is_quiet)))),
                auxiliary_inputs=self.auxiliary_inputs,
                cluster=cluster,
                keep_prior=keep_prior,
                check_frames=check_frames,
                max_image_bytes=get_physical_memory_bytes(),
            )
            for image in reconstruct_scan(request, self.queue):
                writer.append(image)
                if job.on_image is not None:
                    job.on_image(image)
        for (space, name), values in counters.items():
            descriptions.get(space, {})[f"n_{name}s"] = len(values)
        self._print_summary([descriptions[space] for space in sorted(descriptions)], writer.image_count)
        if job.pacs_client is not None:
            store_directory(job.pacs_client, job.output_path, job.quiet)

    def _print_summary(self, series: list[dict[str, Any]], image_count: int) -> None:
        job = self.job
        if self.header.depends_on_noise_scan and not job.auxiliary_paths.noise and not self.statistics.has_noise:
            logger.warning("the noise scan is in another measurement, so the noise was estimated; give it as --noise")
        for repair in () if job.quiet else self.header.repairs:
            typer.echo(f"note: {repair}", err=True)
        for description in series:  # axes in the wrong order give a plausible image too
            typer.echo(f"Read {format_headline(description)}.", err=True)
        print_output_summary(image_count, self.output_paths, self.start_time, job.quiet)
        if job.prior_output_path is not None and not job.quiet:
            typer.echo(f"Wrote the prior to {job.prior_output_path}.", err=True)


def print_output_summary(image_count: int, paths: Sequence[Path], start_time: float, quiet: bool) -> None:
    """Print `image_count`, `paths` and the seconds since the `time.perf_counter` value `start_time`, unless `quiet`."""
    if not quiet:
        images = "1 image" if image_count == 1 else f"{image_count} images"
        elapsed_s = time.perf_counter() - start_time
        typer.echo(f"Wrote {images} to {', '.join(map(str, paths))} in {elapsed_s:.1f} s.", err=True)
