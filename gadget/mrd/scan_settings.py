"""A scan's header and the user's settings, each completed by the other."""

from gadget.config import ScanSettings
from gadget.mrd.header import Header, parse_header
from gadget.mrd.qalas_timing import apply_header_timing
from zsdugp.config.settings import Settings


def parse_header_with_settings(xml: bytes | str, settings: Settings) -> tuple[Header, ScanSettings]:
    """Return the header `xml` with the k-space centre of `settings`, and `settings` with its QALAS timing."""
    scan_settings = ScanSettings.from_settings(settings)
    header = parse_header(xml).replace_centre(scan_settings.centre_partition, scan_settings.centre_line)
    return header, apply_header_timing(scan_settings, header)
