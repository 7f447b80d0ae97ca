import ismrmrd
import numpy as np

from gadget.assembly.assembler import assemble_frame
from gadget.assembly.sorting import sort_frames
from gadget.mrd.header import parse_header
from tests.helpers import (
    make_acquisitions,
    make_header_xml,
    make_random_complex,
)
from tests.zsdugp.calibration.phantoms import SENSE


def test_assembled_calibration_has_every_contrast():
    kspace, flags = make_random_complex(2, 3, 24, 16), [ismrmrd.ACQ_IS_PARALLEL_CALIBRATION]
    acquisitions = []
    for contrast in (1, 0):
        acquisitions += make_acquisitions(kspace[contrast], flags=flags, contrast=contrast)
        acquisitions += make_acquisitions(kspace[contrast], range(0, 24, 2), contrast=contrast)
    header = parse_header(make_header_xml((24, 16), mode="separate"))
    (frame,) = sort_frames(header, acquisitions)
    np.testing.assert_allclose(assemble_frame(frame, header, SENSE).calibration[:, :, 0], kspace, rtol=1e-5)
