"""The chain of acquisition stages that every host and command applies."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ismrmrd import Acquisition

from gadget.config import ScanSettings
from gadget.mrd.header import Header, parse_header
from gadget.preprocessing.counters import detect_multiband, warn_of_missing_counters
from gadget.preprocessing.diffusion_volumes import separate_diffusion_volumes
from gadget.preprocessing.emi import cancel_emi
from gadget.preprocessing.epi.stage import correct_epi
from gadget.preprocessing.fov_shift import apply_phase_offset, remove_sign_alternation
from gadget.preprocessing.multiband.detection import detect_unmarked_multiband
from gadget.preprocessing.multiband.stage import flag_single_band_references, group_multiband_slices
from gadget.preprocessing.phase_correction import correct_echo_phase
from gadget.preprocessing.polarity import flag_reversed_echoes
from gadget.preprocessing.raw_data_correction import unflag_raw_data_correction
from zsdugp.config.settings import Settings
from zsdugp.errors import InputError

# A stage is a generator that runs in the reading thread. It buffers at most one repetition, keeps the order, modifies
# no acquisition in place, and yields those that it cannot interpret, so that the sorter reports them. To add one, write
# a module in this package and list its function in `STAGES`. Its options are fields of `ScanSettings`.
AcquisitionStage = Callable[[Header, Iterator[Acquisition], ScanSettings], Iterator[Acquisition]]

STAGES: tuple[AcquisitionStage, ...] = (
    unflag_raw_data_correction,  # it decides which readouts the other stages see
    separate_diffusion_volumes,
    flag_single_band_references,
    cancel_emi,  # it needs the samples in time order
    correct_epi,
    correct_echo_phase,
    flag_reversed_echoes,
    remove_sign_alternation,
    apply_phase_offset,
    group_multiband_slices,  # no later stage may copy its reference lines
    detect_multiband,
    detect_unmarked_multiband,
    warn_of_missing_counters,
)


def preprocess_acquisitions(
    header_xml: bytes | str, acquisitions: Iterable[Acquisition], settings: Settings
) -> Iterable[Acquisition]:
    """Apply `STAGES` in order to the `acquisitions` of a scan with `header_xml` and `settings`.

    A sequence gives a list, and any other iterable a lazy iterator.
    """
    try:
        header = parse_header(header_xml)
    except InputError:
        return acquisitions  # the caller reports the header, and a host must still drain its connection
    processed, scan_settings = iter(acquisitions), ScanSettings.from_settings(settings)
    for stage in STAGES:
        processed = stage(header, processed, scan_settings)
    return list(processed) if isinstance(acquisitions, Sequence) else processed
