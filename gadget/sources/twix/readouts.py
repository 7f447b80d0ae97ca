"""Conversion of twix readouts to ISMRMRD acquisitions. Fields go where `siemens_to_ismrmrd` puts them."""

from collections.abc import Callable, Iterator

import ismrmrd
import numpy as np
from ismrmrd import Acquisition
from ismrmrd.hdf5 import acquisition_header_dtype
from scipy.spatial.transform import Rotation

from gadget.mrd.readouts import make_flag_mask
from gadget.sources.twix.container import Measurement, has_flag

# The MDH name of each ISMRMRD counter.
COUNTER_NAMES = {
    "kspace_encode_step_1": "Lin",
    "kspace_encode_step_2": "Par",
    "average": "Ave",
    "slice": "Sli",
    "contrast": "Eco",
    "phase": "Phs",
    "repetition": "Rep",
    "set": "Set",
    "segment": "Seg",
}
_FIELD_NAMES = {
    "measurement_uid": "MeasUID",
    "scan_counter": "ScanCounter",
    "acquisition_time_stamp": "TimeStamp",
    "number_of_samples": "SamplesInScan",
    "available_channels": "UsedChannels",
    "active_channels": "UsedChannels",
    "center_sample": "CenterCol",
}
_FLAGS = {
    "NOISEADJSCAN": ismrmrd.ACQ_IS_NOISE_MEASUREMENT,
    "FIRSTSCANINSLICE": ismrmrd.ACQ_FIRST_IN_SLICE,
    "LASTSCANINSLICE": ismrmrd.ACQ_LAST_IN_SLICE,
    "LASTSCANINMEAS": ismrmrd.ACQ_LAST_IN_REPETITION,
    "PATREFSCAN": ismrmrd.ACQ_IS_PARALLEL_CALIBRATION,
    "PATREFANDIMASCAN": ismrmrd.ACQ_IS_PARALLEL_CALIBRATION_AND_IMAGING,
    "REFLECT": ismrmrd.ACQ_IS_REVERSE,
    "PHASCOR": ismrmrd.ACQ_IS_PHASECORR_DATA,
    "SLICE_ACCEL_PHASCOR": ismrmrd.ACQ_IS_PHASECORR_DATA,
    "RTFEEDBACK": ismrmrd.ACQ_IS_RTFEEDBACK_DATA,
    "HPFEEDBACK": ismrmrd.ACQ_IS_HPFEEDBACK_DATA,
    "RETRO_DUMMYSCAN": ismrmrd.ACQ_IS_DUMMYSCAN_DATA,
    "B1_CONTROLLOOP": ismrmrd.ACQ_IS_DUMMYSCAN_DATA,
    "REFPHASESTABSCAN": ismrmrd.ACQ_IS_PHASE_STABILIZATION_REFERENCE,
    "PHASESTABSCAN": ismrmrd.ACQ_IS_PHASE_STABILIZATION,
}
_ADJUSTMENT_NOISE_DWELL_US = {"AdjCoilSens": 5.0, "AdjQuietCoilSens": 4.0}


def is_adjustment(measurement: Measurement) -> bool:
    """Return whether `measurement` is a coil sensitivity prescan."""
    return measurement.protocol.name in _ADJUSTMENT_NOISE_DWELL_US


def convert_flags(mdhs: np.ndarray) -> np.ndarray:
    """Return the ISMRMRD flags of `mdhs`."""
    flags = np.zeros(len(mdhs), np.uint64)
    for name, flag in _FLAGS.items():
        flags[has_flag(mdhs, name)] |= np.uint64(make_flag_mask(flag))
    flags[has_flag(mdhs, "PATREFANDIMASCAN")] &= ~np.uint64(make_flag_mask(ismrmrd.ACQ_IS_PARALLEL_CALIBRATION))
    return flags


def read_acquisitions(
    measurement: Measurement, select: Callable[[np.ndarray], np.ndarray] | None = None, is_multiband: bool = False
) -> Iterator[Acquisition]:
    """Yield the readouts of `measurement`, after raw data correction. Reflected ones stay in time order.

    Args:
        select: given an array of MDHs, returns the mask of those to read. The default is all.
        is_multiband: `idx.user[0]` marks the single-band reference and its navigators, instead of holding Ida.
    """
    for mdhs, offsets in measurement.iterate_batches():
        heads, needs_correction = _convert_headers(mdhs, measurement), has_flag(mdhs, "RAWDATACORRECTION")
        if is_multiband:
            heads["idx"]["user"][:, 0] = has_flag(mdhs, "SLICE_ACCEL_REFSCAN", "SLICE_ACCEL_PHASCOR")
        for index in np.flatnonzero(select(mdhs)) if select else range(len(mdhs)):
            head = ismrmrd.AcquisitionHeader.from_buffer_copy(heads[index])
            samples = measurement.read_samples(offsets[index], head.active_channels, head.number_of_samples)
            if needs_correction[index]:
                samples *= measurement.protocol.get_correction_factors(mdhs["CoilSelect"][index], len(samples))[:, None]
            yield Acquisition(head, samples)


def _convert_headers(mdhs: np.ndarray, measurement: Measurement) -> np.ndarray:
    heads, counters = np.zeros(len(mdhs), acquisition_header_dtype), mdhs["Counter"]
    heads["version"], heads["flags"] = 1, convert_flags(mdhs)
    for name, mdh_name in _FIELD_NAMES.items():
        heads[name] = mdhs[mdh_name]
    for name, mdh_name in COUNTER_NAMES.items():
        heads["idx"][name] = counters[mdh_name]
    user_counters = [counters[name] for name in ("Ida", "Idb", "Idc", "Idd", "Ide")]
    heads["idx"]["user"][:, :7] = np.transpose([*user_counters, mdhs["CenterLin"], mdhs["CenterPar"]])
    heads["physiology_time_stamp"][:, 0] = mdhs["PMUTimeStamp"]
    heads["discard_pre"], heads["discard_post"] = mdhs["CutOff"]["Pre"], mdhs["CutOff"]["Post"]
    parameters = np.hstack([mdhs["IceProgramPara"], mdhs["FreePara" if measurement.is_vb else "ReservedPara"]])
    heads["user_int"][:, :7], heads["user_int"][:, 7] = parameters[:, :7], mdhs["TimeSinceLastRF"]

    position, quaternions = mdhs["SliceData"]["SlicePos"], mdhs["SliceData"]["Quaternion"]
    heads["position"] = np.column_stack([position["Sag"], position["Cor"], position["Tra"]])
    is_valid = np.isclose(np.linalg.norm(quaternions.astype(float), axis=1), 1, atol=0.01)
    if is_valid.any():
        # The MDH has the scalar first, and SciPy last.
        matrices = Rotation.from_quat(np.roll(quaternions[is_valid], -1, axis=1)).as_matrix()
        for column, name in enumerate(("phase_dir", "read_dir", "slice_dir")):
            heads[name][is_valid] = matrices[..., column]

    is_noise = has_flag(mdhs, "NOISEADJSCAN")
    heads["sample_time_us"] = measurement.protocol.get_number("sRXSPEC.alDwellTime.0") / 1000
    if not measurement.protocol.has_sequence("pulseq"):  # its noise scan uses the sequence's own ADC
        heads["sample_time_us"][is_noise] = _get_noise_dwell_us(measurement, mdhs["SamplesInScan"][is_noise].clip(1))
    if is_adjustment(measurement):
        heads["flags"][~is_noise] |= np.uint64(make_flag_mask(ismrmrd.ACQ_IS_SURFACECOILCORRECTIONSCAN_DATA))
    return heads


def _get_noise_dwell_us(measurement: Measurement, sample_counts: np.ndarray) -> np.ndarray | float:
    """The protocol does not state it. These are the values of `compute_noise_sample_in_us` in the converter."""
    if "XA" in measurement.protocol.get_text("SoftwareVersions"):
        return 5.0
    if is_adjustment(measurement):
        return _ADJUSTMENT_NOISE_DWELL_US[measurement.protocol.name]
    return 1e6 / 130 / sample_counts if measurement.is_vb else 76800 // sample_counts.astype(int) / 10
