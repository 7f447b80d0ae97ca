"""The slices of a multiband frame, which holds their summed lines and the reference of each."""

from collections.abc import Iterable
from dataclasses import replace

from ismrmrd import Acquisition

from gadget.assembly.frames import Frame, get_sort_key
from gadget.mrd.multiband import BandReference
from gadget.preprocessing.acquisitions import copy_readout


def split_frame(frame: Frame) -> list[Frame]:
    """Return a frame with the counter and position of each simultaneous slice of `frame`, to label its images."""
    return [
        replace(
            frame,
            key=key,
            contrasts=[[_move_readout(readout, band) for readout in readouts] for readouts in frame.contrasts],
            reference=[],
        )
        for key, band in zip(frame.slice_keys, frame.bands, strict=False)
    ] or [frame]


def split_frames(frames: Iterable[Frame]) -> list[Frame]:
    """Return the results of `split_frame` for all `frames`, sorted by `get_sort_key`."""
    return sorted((part for frame in frames for part in split_frame(frame)), key=get_sort_key)


def _move_readout(readout: Acquisition, band: BandReference) -> Acquisition:
    moved = copy_readout(readout)
    moved.idx.slice, moved.position = band.slice_index, band.position
    return moved
