"""Conversion of raw EPI echo trains to Cartesian lines without a Nyquist ghost."""
