"""B0 distortion along the readout: its correction, and the estimation of the field from two scans."""
