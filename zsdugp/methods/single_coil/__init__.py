"""Reconstruction of single-coil scans, as from portable low-field scanners. Start with `solver`.

Such a scan has no aliases to unfold. Its errors are noise, interference and violations of conjugate symmetry, each of
which is estimated from the scan itself. Tensors here have no coil axis: they are (slice, contrast, z, y, x).
"""
