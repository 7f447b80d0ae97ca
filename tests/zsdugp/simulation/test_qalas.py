import numpy as np
import pytest

from zsdugp.simulation.qalas import paper_masks


def test_paper_masks_have_nominal_acceleration_and_distinct_skipped_sides():
    masks = paper_masks()
    assert masks.size / masks.sum() == pytest.approx(16.3, abs=0.01)
    centroids = np.array([np.argwhere(mask).mean(0) - (104, 88) for mask in masks])
    assert len({round(np.degrees(np.arctan2(*centroid)) / 45) % 8 for centroid in centroids}) == 5
