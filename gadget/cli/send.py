"""`zsdugp send`: reconstruct a scan on a server."""

from __future__ import annotations

import itertools
import json
import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gadget.cli.inputs import read_input
from gadget.cli.jobs import print_output_summary
from gadget.cli.options import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    Complex,
    FormatName,
    Output,
    Quiet,
    Scan,
    add_settings_options,
    close_fifo_on_failure,
)
from gadget.config import HostSettings
from gadget.mrd.protocol import Message, MessageId, get_message_id
from zsdugp.errors import InputError, SettingsError, ZsdugpError

if TYPE_CHECKING:
    import ismrmrd

logger = logging.getLogger(__name__)


@close_fifo_on_failure
@add_settings_options(model=HostSettings)
def send(
    scan: Scan,
    output: Output,
    settings: HostSettings,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Server address.")] = DEFAULT_HOST,
    port: Annotated[int, typer.Option(min=1, max=65535, help="Server port.")] = DEFAULT_PORT,
    name: Annotated[
        str, typer.Option("--name", "-c", metavar="NAME", help="Config name. On a Gadgetron, an installed chain.")
    ] = "zsdugp_parallel.xml",
    chain: Annotated[
        Path | None, typer.Option("--chain", "-C", metavar="FILE", help="Chain to send, instead of a name.")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, max=10**6, help="Socket timeout, in seconds.")] = 3600,
    format_name: FormatName = None,
    keep_complex: Complex = False,
    quiet: Quiet = False,
) -> None:
    """Send a scan to `zsdugp serve` or a Gadgetron, and write the images. Only settings that you give are sent."""
    from gadget.hosts.client import ServerError, send_scan
    from gadget.sinks.checks import check_output
    from gadget.sinks.fingerprint import ScanIdentity
    from gadget.sinks.pipes import close_fifo
    from gadget.sinks.writers import get_extra_series_paths, open_writer
    from gadget.sources.statistics import AcquisitionStatistics

    start_time = time.perf_counter()
    if name.lower().endswith((".yaml", ".yml")):
        raise SettingsError(f"-c names a config on the server; give the settings file as --config {name}")
    requested = (settings.replace(pixels="complex") if keep_complex else settings).model_dump(exclude_unset=True)
    output_format = check_output(output, [scan], format_name, requested.get("pixels") == "complex")
    for path in get_extra_series_paths(output, output_format, settings.extra_series_names).values():
        check_output(path, [scan], output_format.name)
    config = Message(MessageId.CONFIG_NAME, name.encode(errors="replace")) if chain is None else _read_chain(chain)
    header, messages = read_input(scan, with_waveforms=True)
    statistics = AcquisitionStatistics()
    items = (item for item in statistics.observe(messages) if get_message_id(item) != MessageId.TEXT)
    is_adjustment_scan, data = _peek_adjustment(header.body, items, settings)
    if is_adjustment_scan:
        list(send_scan((host, port), config, header.body, requested, data, timeout))
        close_fifo(output)
        if not quiet:
            typer.echo("Sent a noise measurement, which has no images.", err=True)
        return
    parameters, image = {"pixels": "float", "split_volumes": False} | requested, None
    identity = ScanIdentity(scan, header, statistics)
    with open_writer(output, output_format, identity, lambda error: isinstance(error, ServerError)) as writer:
        for received in send_scan((host, port), config, header.body, parameters, data, timeout):
            writer.append(received)
            image = image if "zsdugp_extra_series" in received.meta else received
        if image is None:
            raise ZsdugpError("the server sent neither images nor an error; see its log, and check the chain")
        _warn_if_ignored(requested, image)
    print_output_summary(writer.image_count, [output], start_time, quiet)


def _peek_adjustment(header_xml: bytes, items: Iterator[Any], settings: HostSettings) -> tuple[bool, Iterable[Any]]:
    """Return whether the scan holds only noise and coil adjustments, and all of its `items`."""
    from gadget.mrd.readouts import is_adjustment
    from gadget.preprocessing.chain import preprocess_acquisitions

    peeked, has_adjustment = [], False
    for item in items:
        peeked.append(item)
        if not isinstance(item, Message):
            if not is_adjustment(item):
                return False, itertools.chain(peeked, items)
            has_adjustment = True
    # Every image line of a Siemens scan can carry the flag of a coil adjustment, which a stage then clears.
    readouts = (item for item in peeked if not isinstance(item, Message))
    return has_adjustment and all(map(is_adjustment, preprocess_acquisitions(header_xml, readouts, settings))), peeked


def _read_chain(path: Path) -> Message:
    try:
        config = Message(MessageId.CONFIG_TEXT, path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read the chain {path}: {error.strerror}") from None
    if b"<stream" not in config.body and b"<gadget" not in config.body:
        raise InputError(f"{path} is no Gadgetron chain: it has no <stream> element; give a chain, saved as UTF-8")
    return config


def _warn_if_ignored(requested: dict[str, Any], image: ismrmrd.Image) -> None:
    defaults = HostSettings().model_dump(include={"intensity_correction", "extra_series"})  # images omit these values
    applied = defaults | json.loads(image.meta.get("zsdugp_settings") or "{}")
    applied["pixels"] = {"f": "float", "c": "complex"}.get(image.data.dtype.kind, "integer")
    if ignored := [name for name, value in requested.items() if applied.get(name, value) != value]:
        logger.warning("the server did not use %s; a Gadgetron takes settings only from its chain", ", ".join(ignored))
