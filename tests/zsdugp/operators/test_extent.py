import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from zsdugp.operators.extent import Extent
from zsdugp.simulation.patterns import Pattern


@given(
    line_count=st.integers(64, 300),
    acceleration=st.integers(1, 4),
    fraction=st.sampled_from([5 / 8, 6 / 8, 7 / 8]),
    skipped=st.sampled_from(["early", "late"]),
)
def test_partial_fourier_side_and_fraction_are_derived_from_mask(line_count, acceleration, fraction, skipped):
    extent = Extent.from_mask(torch.from_numpy(Pattern(acceleration, fraction, skipped).get_regular_lines(line_count)))
    assert extent.skipped == skipped
    assert extent.fraction == pytest.approx(fraction, abs=(acceleration + 1) / line_count)


@given(line_count=st.integers(16, 300), acceleration=st.integers(1, 6))
def test_acceleration_alone_is_not_partial_fourier(line_count, acceleration):
    extent = Extent.from_mask(torch.from_numpy(Pattern(acceleration, 1).get_regular_lines(line_count)))
    assert (extent.skipped, extent.fraction, extent.band) == (None, 1, line_count)


def test_symmetric_zero_padding_reduces_band_and_is_not_partial_fourier():
    lines = torch.zeros(128, dtype=torch.bool)
    lines[16:112] = True
    assert (Extent.from_mask(lines).skipped, Extent.from_mask(lines).band) == (None, 96)
