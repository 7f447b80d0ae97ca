import numpy as np
import pytest

from tests.regression.cases import CASES, IMAGES_PATH

# Rounding differs between processors and torch releases, and the zero-shot fit amplifies it.
MAX_RELATIVE_ERROR = 1e-3


@pytest.mark.parametrize("name", CASES)
def test_image_matches_stored_image(name):
    with np.load(IMAGES_PATH) as images:
        expected = images[name]
    image = CASES[name]()
    assert image.shape == expected.shape
    assert np.linalg.norm(image - expected) <= MAX_RELATIVE_ERROR * np.linalg.norm(expected)
