"""`zsdugp serve`: run the MRD server for inline reconstruction."""

import logging
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from gadget.cli.options import DEFAULT_HOST, DEFAULT_PORT, B0MapFile, PriorFile, Quiet, add_settings_options
from gadget.cli.store import AeTitle, Pacs
from gadget.config import HostSettings
from gadget.sinks.pacs import DEFAULT_CALLING_TITLE, PacsClient
from zsdugp.errors import SettingsError


@add_settings_options(
    model=HostSettings,
    shown_defaults={"pixels": "integer; float to a Gadgetron", "split_volumes": "true; false to a Gadgetron"},
)
def serve(
    settings: HostSettings,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Address to bind. 0.0.0.0 accepts any remote client.")
    ] = DEFAULT_HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Port to bind. 0 selects a free one.")] = DEFAULT_PORT,
    max_scans: Annotated[int, typer.Option(min=1, max=256, help="Concurrent scans. More are refused.")] = 8,
    max_gigabytes: Annotated[
        float, typer.Option(min=0.001, help="Limit on a scan's raw data and buffered images.")
    ] = 8,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, help="Socket timeout, in seconds.")] = 600,
    prior: PriorFile = None,
    b0_map: B0MapFile = None,
    save_raw: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Keep each scan, with patient details, for `replay`.")
    ] = None,
    save_raw_gigabytes: Annotated[
        float, typer.Option(min=0.001, help="Quota of --save-raw. The oldest scans are deleted.")
    ] = 50,
    pacs: Pacs = None,
    ae_title: AeTitle = DEFAULT_CALLING_TITLE,
    pacs_spool: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Holds DICOM images until --pacs has stored them.")
    ] = None,
    metrics: Annotated[bool, typer.Option(help="Serve /health and /metrics over HTTP.")] = True,
    metrics_host: Annotated[str, typer.Option(metavar="ADDRESS", help="Address to bind for HTTP.")] = DEFAULT_HOST,
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Port to bind for HTTP.", show_default="--port plus 10000")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Serve scanners (FIRE, OpenRecon), `zsdugp send` and Gadgetron's connect mode. Settings are the defaults."""
    from gadget.hosts.monitoring import Metrics, MonitoringServer
    from gadget.hosts.pacs_spool import PacsSpool
    from gadget.hosts.raw_archive import RawArchive
    from gadget.hosts.server import Server, ServerLimits, ServerServices
    from gadget.sources.b0_maps import read_b0_map
    from zsdugp import Prior

    if (pacs is None) != (pacs_spool is None):
        raise SettingsError("give both --pacs and --pacs-spool DIRECTORY, which holds images until the PACS has them")
    if math.isnan(save_raw_gigabytes):
        raise SettingsError("--save-raw-gigabytes is nan; give a positive number")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
    logging.getLogger("gadget").setLevel(logging.WARNING if quiet else logging.INFO)
    initial_weights = None if prior is None else Prior.load(prior)
    if initial_weights is not None:
        initial_weights.check_method(settings)
    field_map = None if b0_map is None else read_b0_map(b0_map)
    limits = ServerLimits(max_scans, timeout, max_gigabytes * 1e9)
    server_metrics, archive, spool = Metrics(), None, None
    if pacs is not None and pacs_spool is not None:
        spool = PacsSpool(PacsClient(pacs, ae_title), pacs_spool, server_metrics)
    if save_raw is not None:
        archive = RawArchive(save_raw, save_raw_gigabytes * 1e9, settings, prior, b0_map)
    services = ServerServices(server_metrics, archive, spool)
    # An empty host would mean every interface, and is what an unset shell variable gives.
    host, metrics_host = host or DEFAULT_HOST, metrics_host or DEFAULT_HOST
    with MonitoringServer(server_metrics, metrics_host, metrics_port, port) if metrics else nullcontext() as monitoring:
        Server(host, port, settings, limits, initial_weights, services, field_map).serve(monitoring)
