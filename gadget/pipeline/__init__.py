"""The pipeline from acquisitions to images. Every host and command calls it, so all produce the same pixels."""

from gadget.pipeline.request import ScanRequest
from gadget.pipeline.scan import reconstruct_scan

__all__ = ["ScanRequest", "reconstruct_scan"]
