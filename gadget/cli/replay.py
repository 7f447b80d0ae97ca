"""`zsdugp replay`: reconstruct a recording of `serve --save-raw` as the server did."""

import logging
import os
import time
import zlib
from pathlib import Path
from typing import Annotated

import typer

import zsdugp
from gadget.cli.jobs import print_output_summary
from gadget.cli.options import FormatName, Output, Quiet, close_fifo_on_failure
from gadget.config import HostSettings

logger = logging.getLogger(__name__)


@close_fifo_on_failure
def replay(
    recording: Annotated[Path, typer.Argument(help="A file of `serve --save-raw`.", show_default=False)],
    output: Output,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Replaces the server's device.")] = None,
    prior: Annotated[Path | None, typer.Option(metavar="FILE", help="Replaces the server's --prior.")] = None,
    format_name: FormatName = None,
    quiet: Quiet = False,
) -> None:
    """Replay a saved scan offline, with the server's and the client's settings, and write the images it got."""
    from gadget.hosts.client import ServerError
    from gadget.hosts.replay import RecordedScan
    from gadget.sinks.checks import check_output
    from gadget.sinks.fingerprint import ScanIdentity
    from gadget.sinks.writers import open_writer
    from gadget.sources.statistics import AcquisitionStatistics

    start_time, scan = time.perf_counter(), RecordedScan.from_file(recording)
    if scan.version != zsdugp.__version__:
        logger.warning("the server was zsdugp %s, and this is %s; images can differ", scan.version, zsdugp.__version__)
    settings = HostSettings().replace(**(scan.settings | ({"device": device} if device else {})))
    prior = prior or scan.prior_path
    initial_weights = None if prior is None else zsdugp.Prior.load(prior)
    output_format = check_output(output, [recording], format_name)
    # The file name is unique, so it replaces the checksum of the samples.
    statistics = AcquisitionStatistics(checksum=zlib.crc32(os.fsencode(recording.name)), is_checksum_final=True)
    identity = ScanIdentity(recording, scan.header, statistics)
    with open_writer(output, output_format, identity, lambda error: isinstance(error, ServerError)) as writer:
        for image in scan.replay_images(settings, initial_weights):
            writer.append(image)
        if not writer.image_count:
            raise zsdugp.InputError(f"{recording} is a noise measurement, which has no images; replay another scan")
    print_output_summary(writer.image_count, [output], start_time, quiet)
