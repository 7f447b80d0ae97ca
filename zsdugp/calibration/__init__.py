"""Noise prewhitening, coil compression, coil maps and the phase reference."""
