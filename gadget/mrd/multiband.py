"""The single-band reference lines of a multiband scan, as the acquisition stages pass them to frame assembly."""

from ismrmrd import Acquisition

from zsdugp.errors import InputError


class BandReference(Acquisition):
    """An unshifted reference line of one slice (band) of a group, at that slice's position.

    Its `idx.slice` is that of the group's image lines, and its `idx.contrast` counts the bands in spatial order.
    """

    slice_index: int  # the slice counter of the band
    caipi_shift: float  # of the band in the image lines, toward higher y, in FOVs


def make_reference_error(cause: str) -> InputError:
    """Return the error for a multiband scan whose reference is unusable because of `cause`."""
    return InputError(
        f"this multiband (simultaneous multi-slice) scan cannot be separated: {cause}; include a single-band reference "
        "of every slice with a fully sampled centre, and mark its lines with idx.user[0] = 1, or give the .dat file"
    )
