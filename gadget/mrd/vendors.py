"""Vendor deviations from the ISMRMRD standard. MaRGE has formats of its own, in `gadget.sources`."""

import re
from dataclasses import dataclass, replace

SIEMENS_TICK_MS = 2.5  # the unit of its time stamps
# A header with this user parameter is from a reader that has applied the raw data correction.
RAW_DATA_CORRECTED_PARAMETER = "RawDataCorrectionApplied"


@dataclass(frozen=True)
class VendorConventions:
    # The inverse transform gives an image that is mirrored, along every Fourier axis, from its header.
    flips_images: bool = False
    # `idx.user[6]` and `[5]` hold the scanner's own centre along z and y.
    has_scanner_centre: bool = False
    # The centre of a reversed readout is counted after reversing it.
    counts_reversed_centre_forward: bool = False
    # The converter states the middle of the acquired lines of a partial Fourier scan as its centre line.
    misreports_centre_line: bool = False
    # ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA can stand for the raw data correction bit, which image readouts carry.
    mislabels_raw_data_correction: bool = False
    # The header never has <multiband>, and repetitions are always the outermost loop.
    omits_multiband: bool = False
    # `user_int` of a diffusion scan holds the b-matrix.
    stores_b_matrix: bool = False
    # The unit of the time stamps. The standard defines none, which is 0 here.
    tick_ms: float = 0
    # The reversed echoes of a bipolar readout lack ACQ_IS_REVERSE.
    omits_reverse_flag: bool = False
    # Successive partitions or lines can alternate in sign, which shifts the image by half the FOV.
    may_alternate_sign: bool = False
    # The samples are centred on the isocentre along the phase-encoding axes, not on `position`.
    omits_phase_offset: bool = False


# https://github.com/PTB-MR/mrpro/issues/828, https://github.com/ismrmrd/siemens_to_ismrmrd/issues/142,
# https://github.com/PTB-MR/mrpro/pull/832, and bit 10 in that converter's `main.cpp`
_SIEMENS = VendorConventions(
    flips_images=True,
    has_scanner_centre=True,
    counts_reversed_centre_forward=True,
    mislabels_raw_data_correction=True,
    omits_multiband=True,
    stores_b_matrix=True,
    tick_ms=SIEMENS_TICK_MS,
)
# `IsmrmrdPhilips.xsl` in https://github.com/ismrmrd/philips_to_ismrmrd, and its issue 3
_PHILIPS = VendorConventions(misreports_centre_line=True, omits_reverse_flag=True)
# `default.xsl` and `GenericConverter.cpp` in https://github.com/ismrmrd/ge_to_ismrmrd, which undoes the alternation
# only along y, and https://github.com/MagneticResonanceImaging/MRIReco.jl/pull/130
_GE = replace(_PHILIPS, may_alternate_sign=True)
# https://github.com/MagneticResonanceImaging/MRIReco.jl/issues/58, and its issue 186
_BRUKER = VendorConventions(omits_reverse_flag=True, omits_phase_offset=True)
_CONVENTIONS_BY_PATTERN = {".*siemens": _SIEMENS, "philips": _PHILIPS, r"ge\b|general electric": _GE, "bruker": _BRUKER}


def get_vendor_conventions(vendor: str) -> VendorConventions:
    """Return the conventions of `vendor`, the header's `systemVendor`. An unknown vendor has no deviations."""
    return next(
        (conventions for pattern, conventions in _CONVENTIONS_BY_PATTERN.items() if re.match(pattern, vendor.lower())),
        VendorConventions(),
    )
