"""Inputs with several measurements: adjustments, whose noise and coil prescan are kept, followed by one scan.

`siemens_to_ismrmrd -Z` writes every measurement of a multi-RAID file, each with its own header.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse, groupby

from ismrmrd import Acquisition

from gadget.mrd.header import parse_header
from gadget.mrd.protocol import PREAMBLE_IDS, Message, MessageId
from gadget.mrd.readouts import MERGED_PRESCAN_FLAGS, is_noise
from zsdugp.errors import InputError

SECOND_SCAN_ERROR = "it holds a second scan; split it, and reconstruct each scan separately"
_ENCODING_PATTERN = re.compile(rb"<encoding>.*?</encoding>", re.DOTALL)


def transfer_adjustments(
    adjustments: Sequence[tuple[bytes, list[Acquisition]]], scan_xml: bytes
) -> tuple[bytes, list[Acquisition]]:
    """Return the scan's header, and the noise and the latest prescan of `adjustments` in the scan's channel order.

    Each adjustment is its XML header and its readouts. One that lacks a coil of `scan_xml` is omitted.
    A prescan adds its encoding space to the header.
    """
    header_xml, noise, prescan = scan_xml, [], list[Acquisition]()
    for adjustment_xml, readouts in adjustments:
        try:
            adjustment, scan = parse_header(adjustment_xml), parse_header(scan_xml)
        except InputError:
            continue  # an invalid header of the scan is reported by its reader
        noise += reorder_channels(filter(is_noise, readouts), adjustment.coil_names, scan.coil_names)
        # The array has set 0, and the body coil set 1 or fewer channels.
        lines = sorted(filterfalse(is_noise, readouts), key=_get_receiver)
        receivers = [list(group) for _, group in groupby(lines, _get_receiver)]
        encoding, scan_encodings = _ENCODING_PATTERN.search(adjustment_xml), list(_ENCODING_PATTERN.finditer(scan_xml))
        if len(receivers) == 2 and encoding and scan_encodings:
            prescan = reorder_channels(receivers[0], adjustment.coil_names, scan.coil_names) + receivers[1]
            end = scan_encodings[-1].end()
            header_xml = scan_xml[:end] + encoding[0] + scan_xml[end:]
            for readout in prescan:
                readout.flags |= MERGED_PRESCAN_FLAGS
                readout.encoding_space_ref = len(scan.spaces)
    return header_xml, noise + prescan


def _get_receiver(readout: Acquisition) -> tuple[int, int]:
    return readout.idx.set, -readout.active_channels


def reorder_channels(
    readouts: Iterable[Acquisition], adjustment_names: Sequence[str], scan_names: Sequence[str]
) -> list[Acquisition]:
    """Return `readouts` of the coils `adjustment_names` with the channels `scan_names`, or none if one is missing."""
    if adjustment_names == scan_names or not (adjustment_names and scan_names):
        return list(readouts)
    if len(set(scan_names)) < len(scan_names) or not set(scan_names) <= set(adjustment_names):
        return []
    channel_order, reordered = [adjustment_names.index(name) for name in scan_names], []
    for readout in readouts:
        if readout.active_channels == len(adjustment_names):
            head = readout.getHead()
            head.active_channels = len(channel_order)
            reordered.append(Acquisition(head, readout.data[channel_order], readout.traj))
    return reordered


def merge_adjustments(messages: Iterator[Acquisition | Message]) -> Iterator[Acquisition | Message]:
    """Yield the header of the first measurement with image data, the adjustments before it, and its own messages.

    Raises:
        InputError: another header follows the image data.
    """
    adjustments: list[tuple[bytes, list[Acquisition]]] = []
    header, is_adjustment = None, False
    buffered: list[Acquisition | Message] = []
    for message in messages:
        if isinstance(message, Message) and message.id == MessageId.HEADER:
            if header is not None:
                adjustments.append((header.body, [item for item in buffered if not isinstance(item, Message)]))
            header, buffered = message, []
            try:
                is_adjustment = parse_header(header.body).is_adjustment
            except InputError:
                break  # its reader reports it without waiting for data
        elif header is None:
            yield message
        else:
            buffered.append(message)
            if not (isinstance(message, Message) or is_adjustment or is_noise(message)):
                break
    if header is None:
        return
    header_xml, buffered[:0] = transfer_adjustments(adjustments, header.body)
    adjustments.clear()
    yield header if header_xml is header.body else Message(MessageId.HEADER, header_xml)
    for message in chain(buffered, messages):
        if isinstance(message, Message) and message.id in PREAMBLE_IDS:
            raise InputError(SECOND_SCAN_ERROR)
        yield message
