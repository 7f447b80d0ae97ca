"""Devices, CUDA graphs, and the progress, deadline and cancellation of a solve."""
