"""`zsdugp inspect`: summarise a scan without reconstructing it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gadget.cli.descriptions import format_summary_rows
from gadget.cli.inputs import read_input
from gadget.cli.options import QALAS_SETTINGS, Scan, add_settings_options
from gadget.config import ScanSettings

_VISIBLE_SETTINGS = (
    "matrix",
    "acquired_fraction",
    "filled_side",
    "emi_channels",
    "centre_line",
    "centre_partition",
    "volume_memory_gb",
    *QALAS_SETTINGS,
)


@add_settings_options(*(ScanSettings.model_fields.keys() - _VISIBLE_SETTINGS), model=ScanSettings)
def inspect(
    scan: Scan,
    settings: ScanSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not text.")] = False,
    mask: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Write the sampling masks.")] = None,
) -> None:
    """Print a scan's matrix, sampling, calibration and corrections, without reconstructing it."""
    from gadget.assembly.placement import compute_sampling_mask
    from gadget.assembly.sorting import sort_frames
    from gadget.assembly.summary import summarise_scan
    from gadget.mrd.decoding import filter_acquisitions
    from gadget.mrd.scan_settings import parse_header_with_settings
    from gadget.preprocessing.chain import preprocess_acquisitions
    from gadget.sinks.atomic import write_atomically
    from gadget.sinks.checks import check_output
    from gadget.sinks.montage import write_montage

    if mask is not None:
        check_output(mask, [scan], "png")
    message, data = read_input(scan)
    header, settings = parse_header_with_settings(message.body, settings)
    frames = sort_frames(header, preprocess_acquisitions(message.body, filter_acquisitions(data), settings))
    summary = summarise_scan(header, frames, settings)
    if mask is not None:
        masks = [compute_sampling_mask(frames[0], lines, settings) for lines in frames[0].contrasts]
        tiles = [lines if frames[0].is_volume else lines.T & samples for lines, samples, _ in masks]
        with write_atomically(mask) as temporary_path:
            write_montage(temporary_path, [(tile, len(tile) / tile.shape[1]) for tile in tiles], is_smooth=False)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        typer.echo("\n".join(f"{label:13}{text}" for label, text in format_summary_rows(summary)))
