"""Detection of twix files, which works without twixtools."""

import re
from collections.abc import Iterable
from importlib.util import find_spec

from ismrmrd import Acquisition

from gadget.mrd.protocol import Message
from gadget.sources.source import InputFile, Source
from zsdugp.errors import InputError

# From VD on: an ID, 1 to 64 measurements, two more IDs, and the offset 10240 of the first measurement.
_MULTI_RAID_SIGNATURE = re.compile(rb"..\0\0[\x01-\x40]\0{3}.{8}\0\x28\0{6}", re.DOTALL)
# VB: the length of the protocol, the number of its buffers, and the name of the first.
_VB_SIGNATURE = re.compile(rb".{4}[\x01-\x40]\0{3}Config", re.DOTALL)


def _detect_twix(file: InputFile) -> bool:
    return any(signature.match(file.peek_prefix()) for signature in (_MULTI_RAID_SIGNATURE, _VB_SIGNATURE))


def _read_items(file: InputFile) -> Iterable[Acquisition | Message]:
    if find_spec("twixtools") is None:
        raise InputError(
            "Siemens twix files need twixtools, in the extra `siemens`; run `pip install 'zsdugp[siemens]'`"
        )
    if not file.is_regular_file:
        raise InputError("a Siemens twix file cannot be read from a pipe; give its path")
    from gadget.sources.twix.scan import read_scan

    return read_scan(file.stream, is_vb=bool(_VB_SIGNATURE.match(file.peek_prefix())))


SOURCE = Source("Siemens twix", _detect_twix, _read_items)
