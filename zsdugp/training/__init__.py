"""Training of the initial weights on procedural shapes. No measured data are read."""
