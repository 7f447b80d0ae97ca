from dataclasses import replace

from zsdugp.config.qalas_protocol import PUBLISHED_PROTOCOL

ALTERNATIVE_PROTOCOL = replace(
    PUBLISHED_PROTOCOL, cycle_ms=5200, gap_ms=1000, echoes=60, flip_deg=7, t2_decay_ms=80, inversion_delay_ms=40
)
