"""Quantitative maps of a QALAS scan through the pipeline."""

import json

import numpy as np
import pytest

import zsdugp
from gadget.assembly.auxiliary_inputs import AuxiliaryInputs
from tests.helpers import simulate_qalas_scan
from tests.qalas_scans import (
    HEADER,
    MAP_NAMES,
    SETTINGS,
    make_qalas_acquisitions,
    reconstruct_maps,
)
from tests.scans import run_pipeline
from zsdugp.simulation.head import Tissue


def test_maps_follow_the_contrasts_as_series_with_units():
    images = list(run_pipeline(HEADER, make_qalas_acquisitions(), SETTINGS, np.complex64))
    assert [image.image_series_index for image in images] == [0] * 5 + [1, 2, 3, 4]
    assert [(image.meta["zsdugp_quantity"], image.meta["zsdugp_unit"]) for image in images[5:]] == list(
        zip(MAP_NAMES, ("ms", "ms", "1", "%"), strict=True)
    )
    assert json.loads(images[5].meta["zsdugp_settings"])["qalas_t2_prep_ms"] == 109.7
    np.testing.assert_array_equal([image.data[0, 0] for image in images[5:]], reconstruct_maps())
    white_matter_medians = np.median(reconstruct_maps()[:, simulate_qalas_scan().tissue == Tissue.WHITE], 1)
    np.testing.assert_allclose(white_matter_medians[[0, 1, 3]], [850, 65, 90], rtol=0.06)


def test_integer_maps_are_in_milliseconds():
    images = list(run_pipeline(HEADER, make_qalas_acquisitions(), SETTINGS, np.int16, send_preview=lambda _: None))
    np.testing.assert_array_equal(
        [image.data[0, 0] for image in images[5:7]], np.rint(reconstruct_maps()[:2]).clip(max=4095)
    )


def test_b1_map_with_one_slice_far_from_nominal_is_accepted():
    lines = [*make_qalas_acquisitions(), *make_qalas_acquisitions()]
    for line in lines[len(lines) // 2 :]:
        line.idx.slice, line.position[2] = 1, 5
    b1 = np.ones((2, 12, 10))
    b1[1, 1:] = 0.48
    assert len(list(run_pipeline(HEADER, lines, SETTINGS, auxiliary_inputs=AuxiliaryInputs(b1=b1)))) == 18


def test_permuted_contrasts_are_refused():
    lines = make_qalas_acquisitions()
    for line in lines:
        line.idx.contrast = (line.idx.contrast + 4) % 5
    with pytest.raises(zsdugp.InputError, match="contrast 0 is the train after"):
        list(run_pipeline(HEADER, lines, SETTINGS))


def test_wrong_contrast_count_is_refused():
    with pytest.raises(zsdugp.InputError, match="the scan has 4"):
        list(run_pipeline(HEADER, [line for line in make_qalas_acquisitions() if line.idx.contrast < 4], SETTINGS))
