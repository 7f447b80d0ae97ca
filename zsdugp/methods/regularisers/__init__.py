"""Gaussian image priors whose variances are estimated from the current image."""
