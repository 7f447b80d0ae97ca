"""The Fourier transform, sampling, encoding, filters and conjugate gradients."""
