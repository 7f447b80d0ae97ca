"""Conversion of mrd-python's headers and acquisitions to those of MRD version 1."""

from copy import copy
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from ismrmrd import Acquisition

from gadget.mrd.builders import DIRECTION_FIELDS, make_readout
from gadget.sources.marge import make_direction_fields
from gadget.sources.marge_mrd2 import MargeConventions
from zsdugp.errors import InputError

_COUNTERS = ("average", "slice", "contrast", "phase", "repetition", "set", "segment")
_LINE_COUNTERS = ("kspace_encode_step_1", "kspace_encode_step_2")
_LINE_LIMITS = ("kspace_encoding_step_1", "kspace_encoding_step_2")
_VECTOR_FIELDS = ("position", *DIRECTION_FIELDS, "patient_table_position")
_SCALAR_FIELDS = ("scan_counter", "discard_pre", "discard_post", "center_sample", "encoding_space_ref")


def convert_header(header: Any, marge: MargeConventions | None) -> bytes:
    """Return the fields of the `mrd.Header` `header` that a reconstruction uses as XML, corrected for `marge`."""
    root = Element("ismrmrdHeader", xmlns="http://www.ismrm.org/ISMRMRD")
    if system := header.acquisition_system_information:
        noise_bandwidth = system.relative_receiver_noise_bandwidth
        _set_text(root, "acquisitionSystemInformation/systemVendor", system.system_vendor)
        _set_text(root, "acquisitionSystemInformation/relativeReceiverNoiseBandwidth", noise_bandwidth)
    frequency_hz = header.experimental_conditions.h1resonance_frequency_hz
    _set_text(root, "experimentalConditions/H1resonanceFrequency_Hz", frequency_hz)
    root.extend([_convert_encoding(encoding, marge) for encoding in header.encoding])
    if sequence := header.sequence_parameters:
        for name, values in (("TR", sequence.t_r), ("flipAngle_deg", sequence.flip_angle_deg)):
            _set_text(root, f"sequenceParameters/{name}", values[0] if len(set(values)) == 1 else None)
    if user := header.user_parameters:
        parameters = SubElement(root, "userParameters")
        for parameter in (*user.user_parameter_long, *user.user_parameter_double, *user.user_parameter_string):
            if parameter.name.lower().startswith("qalas"):
                _set_text(entry := SubElement(parameters, "userParameterDouble"), "name", parameter.name)
                _set_text(entry, "value", parameter.value)
    return tostring(root, "utf-8", xml_declaration=True)


def convert_acquisition(acquisition: Any, marge: MargeConventions | None) -> Acquisition:
    """Return the `mrd.Acquisition` `acquisition` in version 1, corrected for `marge`."""
    head, samples = acquisition.head, acquisition.data
    counters = {name: getattr(head.idx, name) or 0 for name in (*_LINE_COUNTERS, *_COUNTERS)}
    if (max_value := max(*counters.values(), *samples.shape)) >= 2**16:
        raise InputError(f"a counter or size of a readout is {max_value:,}, above 65,535; check the exporter")
    fields = {name: getattr(head, name) or 0 for name in _SCALAR_FIELDS}
    fields |= {name: tuple(getattr(head, name)) for name in _VECTOR_FIELDS}
    if marge:
        fields |= {"position": marge.position_mm, **make_direction_fields(marge.axes, marge.is_readout_reversed)}
        fields["center_sample"] = samples.shape[-1] // 2  # MaRGE states round(n / 2), which is larger for some odd n
        counters["slice"] = 0  # MaRGE repeats the partition index here
    dwell_us = (marge and marge.dwell_us) or (head.sample_time_ns or 0) / 1000
    readout = make_readout(samples, flags=int(head.flags), sample_time_us=dwell_us, **fields)
    for name, value in counters.items():
        setattr(readout.idx, name, value)
    for index, value in enumerate(head.idx.user[: len(readout.idx.user)]):
        readout.idx.user[index] = value
    return readout


def _convert_encoding(encoding: Any, marge: MargeConventions | None) -> Element:
    element, limits = Element("encoding"), encoding.encoding_limits
    matrix_order = fov_order = marge.scanner_axes if marge and marge.scanner_axes else [0, 1, 2]
    if marge and marge.has_swapped_limits:
        fov_order = [2 - axis for axis in marge.axes]
        limits = copy(limits)
        limits.kspace_encoding_step_2 = limits.kspace_encoding_step_0
    for space_name, space in (("encodedSpace", encoding.encoded_space), ("reconSpace", encoding.recon_space)):
        for name, sizes, order in (
            ("matrixSize", space.matrix_size, matrix_order),
            ("fieldOfView_mm", space.field_of_view_mm, fov_order),
        ):
            for axis, index in zip("xyz", order, strict=True):
                _set_text(element, f"{space_name}/{name}/{axis}", getattr(sizes, "xyz"[index]))
    _set_text(element, "encodingLimits", "")
    for counter in (*_LINE_LIMITS, *_COUNTERS):
        for name in ("minimum", "maximum", "center"):
            _set_text(element, f"encodingLimits/{counter}/{name}", getattr(getattr(limits, counter), name, None))
    _set_text(element, "trajectory", encoding.trajectory)
    if parallel := encoding.parallel_imaging:
        for step in _LINE_LIMITS:
            _set_text(
                element, f"parallelImaging/accelerationFactor/{step}", getattr(parallel.acceleration_factor, step)
            )
        _set_text(element, "parallelImaging/calibrationMode", parallel.calibration_mode)
        for name in ("multiband_factor", "calibration_encoding"):
            _set_text(element, f"parallelImaging/multiband/{name}", getattr(parallel.multiband, name, None))
    return element


def _set_text(parent: Element, path: str, value: object) -> None:
    """Write `value` in lower case to the element at `path`, which is created if necessary. None is skipped."""
    if value is None:
        return
    for name in path.split("/"):
        child = parent.find(name)
        parent = SubElement(parent, name) if child is None else child
    parent.text = "".join(filter(str.isprintable, str(getattr(value, "name", value)).lower()))
