import numpy as np
import torch

from tests.helpers import fft, ifft, simulate_head_scan
from zsdugp.operators.phase import estimate_windowed_phase
from zsdugp.operators.sampling import Sampling
from zsdugp.simulation.patterns import Pattern


def test_phase_window_is_limited_to_symmetric_region():
    image = abs(ifft(simulate_head_scan(coil_count=1).clean_kspace[0])) * np.exp(0.7j)
    mask = Pattern(fraction=5 / 8).get_regular_lines(96)[:, None].repeat(80, 1)
    zero_filled = torch.from_numpy(ifft(fft(image) * mask))[None, None, None]
    phase = estimate_windowed_phase(zero_filled, Sampling(torch.from_numpy(mask)[None, None]), 64)[0, 0, 0].numpy()
    np.testing.assert_allclose(np.angle(phase[abs(image) > 0.3]), 0.7, atol=1e-4)
