"""Series of volumes of the same slices: fMRI and other long series, and diffusion."""
