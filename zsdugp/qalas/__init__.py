"""T1, T2 and proton density maps from the five contrasts of QALAS."""
