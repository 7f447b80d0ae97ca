"""Simultaneous multi-slice scans: their slice groups, single-band references and CAIPI shifts."""
