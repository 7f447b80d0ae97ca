"""`zsdugp recon`: reconstruct raw data files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gadget.cli.inputs import AuxiliaryPaths
from gadget.cli.job_queue import JobQueue, connect_cluster
from gadget.cli.jobs import Job
from gadget.cli.options import (
    SCAN_HELP,
    B0MapFile,
    Complex,
    FormatName,
    Output,
    PriorFile,
    Quiet,
    add_settings_options,
    close_fifo_on_failure,
)
from gadget.cli.store import AeTitle, Pacs
from gadget.config import ScanSettings
from gadget.sinks.pacs import DEFAULT_CALLING_TITLE, PacsClient
from gadget.sinks.registry import DirectoryPath, OutputFormat, find_format_by_suffix, get_format
from zsdugp.errors import OutputError, ZsdugpError


@close_fifo_on_failure
@add_settings_options(model=ScanSettings)
def recon(
    scans: Annotated[list[Path], typer.Argument(help=SCAN_HELP, metavar="SCAN...", show_default=False)],
    output: Output,
    settings: ScanSettings,
    format_name: FormatName = None,
    noise: Annotated[Path | None, typer.Option(metavar="FILE", help="Raw data that hold the noise scan.")] = None,
    reference: Annotated[Path | None, typer.Option(metavar="FILE", help="Raw data for coil map estimation.")] = None,
    maps: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Coil maps on the grid of the inverse FFT, as .npy or .npz.")
    ] = None,
    b1: Annotated[
        Path | None,
        typer.Option("--b1", metavar="FILE", help="For QALAS: actual over nominal flip angle, as .npy or .npz."),
    ] = None,
    b0_map: B0MapFile = None,
    b0_scan: Annotated[
        Path | None,
        typer.Option("--b0-scan", metavar="FILE", help="The scan repeated with --b0-shift-us, to estimate B0 from."),
    ] = None,
    prior: PriorFile = None,
    save_prior: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the fitted network weights.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Dask scheduler to distribute planes and scans with.")
    ] = None,
    pacs: Pacs = None,
    ae_title: AeTitle = DEFAULT_CALLING_TITLE,
    keep_complex: Complex = False,
    quiet: Quiet = False,
) -> None:
    """Reconstruct scans. With several, the output is a directory, and a failed scan does not stop the others."""
    auxiliary_paths = AuxiliaryPaths(noise, reference, maps, b1, prior, b0_map, b0_scan)
    output_format = get_format(format_name)
    job = Job(scans[0], output, settings, format_name, auxiliary_paths, keep_complex, quiet, (), save_prior)
    if pacs is not None:
        if (find_format_by_suffix(output) or output_format).name != "dicom":
            raise OutputError(
                f"--pacs sends a DICOM output, but --output is {output}; end it in .dcm, or give --format dicom"
            )
        job = replace(job, pacs_client=PacsClient(pacs, ae_title))
    if len(scans) == 1 and not _is_parent_directory(output, output_format):
        with connect_cluster(scheduler, settings) as cluster:
            job.reconstruct_scan(cluster)
        return
    if len(scans) > 1 and save_prior is not None:
        raise OutputError(f"--save-prior takes one scan, not {len(scans)}; save it from one, and reuse it with --prior")
    output_paths = _make_output_paths(Path(output), scans, output_format.suffixes[0])
    jobs = [
        replace(job, input_path=scan, output_path=path, other_input_paths=scans)
        for scan, path in zip(scans, output_paths, strict=True)
    ]
    if failure_count := JobQueue(jobs, scheduler).run_jobs():
        note = f"; the others are in {output}" if failure_count < len(jobs) else ""
        raise ZsdugpError(f"{failure_count} of {len(jobs)} scans failed{note}")


def _is_parent_directory(output: Path, output_format: OutputFormat) -> bool:
    """Return whether `output` is a directory that receives one output per scan, and not an output itself."""
    # `Path.is_dir` would raise on a name that is too long.
    if find_format_by_suffix(output) or not (isinstance(output, DirectoryPath) or os.path.isdir(output)):  # noqa: PTH112
        return False
    # A directory format writes directly into `output`, unless that already holds the directories of other scans.
    return not output_format.is_directory or any(path.is_dir() for path in output.glob(f"*{output_format.suffixes[0]}"))


def _make_output_paths(directory: Path, scans: Sequence[Path], suffix: str) -> list[Path]:
    if (
        find_format_by_suffix(directory)
        or str(directory) == "-"
        or (os.path.lexists(directory) and not directory.is_dir())
    ):
        raise OutputError(f"several scans need a directory, but --output is {directory}; name one, and give --format")
    names = [f"{scan.stem}{suffix}" for scan in scans]
    name_counts = Counter(name.lower() for name in names)
    for scan, name in zip(scans, names, strict=True):
        if name_counts[name.lower()] > 1:
            raise OutputError(f"{scan} and another scan would both be written to {name}; rename one")
    return [directory / name for name in names]
