import numpy as np
import torch

from tests.helpers import make_random_complex
from zsdugp.operators.coils import compute_compression_matrix, compute_gram_matrix, mix_coils


def test_compression_to_coil_rank_preserves_norm():
    kspace = torch.from_numpy(np.tensordot(make_random_complex(6, 2), make_random_complex(2, 1, 8, 9), 1))[None, None]
    compressed = mix_coils(compute_compression_matrix(compute_gram_matrix(kspace), 2), kspace)
    assert compressed.shape == (1, 1, 2, 1, 8, 9)
    torch.testing.assert_close(compressed.norm(), kspace.norm())
