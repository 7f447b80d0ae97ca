"""Names, units and display windows of the quantitative maps of a QALAS scan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantity:
    """One type of quantitative map."""

    name: str  # the BIDS suffix
    title: str
    field: str  # of `QalasMaps`
    unit: str  # the UCUM code; empty for the input's units
    factor: float = 1  # converts the field's values to `unit`
    window_max: float = 0  # the upper end of the display window; 0 derives it from the pixels


QUANTITIES = (
    Quantity("T1map", "T1", "t1_ms", "ms", window_max=3000),
    Quantity("T2map", "T2", "t2_ms", "ms", window_max=200),
    Quantity("PDmap", "Proton density", "proton_density", ""),
    Quantity("IEmap", "Inversion efficiency", "inversion_efficiency", "%", factor=100, window_max=100),
)
