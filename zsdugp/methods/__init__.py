"""The reconstruction methods of `zsdugp.config.methods.METHODS`, one module each, and their building blocks.

Each method defines `solve(problem, settings, context) -> Solution`. Images are complex (slice, channel, z, y, x) in
units of the noise standard deviation, with one channel for each contrast and map set. Start with `zs_dugp`.
"""
