"""Simulated heads, coil arrays and sampling patterns, in NumPy."""
