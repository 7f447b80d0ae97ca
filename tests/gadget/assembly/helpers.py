"""Assembly of a whole scan into dense arrays."""

from types import SimpleNamespace

import numpy as np

import zsdugp
from gadget.assembly.assembler import assemble_frame
from gadget.assembly.sorting import sort_frames
from gadget.mrd.header import parse_header
from tests.helpers import make_random_complex

RANDOM_KSPACE = make_random_complex(2, 24, 16)


def assemble_scan(xml, acquisitions):
    """Return the fields of each `AssembledFrame`, with its dense `kspace` and `mask`."""
    header, results = parse_header(xml), []
    for frame in sort_frames(header, acquisitions):
        assembled = assemble_frame(frame, header, zsdugp.Settings())
        kspace, mask = assembled.lines.to_dense(frame.grid.solved_shape)
        results.append(SimpleNamespace(**vars(assembled), kspace=kspace, mask=mask))
    return results


def assert_placed(assembled, expected, contrast=0):
    np.testing.assert_allclose(assembled.kspace[contrast, :, 0], expected, atol=1e-5)
    np.testing.assert_array_equal(assembled.mask[contrast, 0], expected[0] != 0)
