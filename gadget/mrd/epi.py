"""The `ConventionalEPI` trajectory description, which gives the timing of an EPI readout."""

from dataclasses import dataclass

EPI_IDENTIFIER = "ConventionalEPI"
# The header's name for each field of `EpiTiming`.
EPI_PARAMETER_NAMES = {
    "ramp_up_us": "rampUpTime",
    "flat_top_us": "flatTopTime",
    "ramp_down_us": "rampDownTime",
    "delay_us": "acqDelayTime",
    "sample_count": "numSamples",
    "dwell_us": "dwellTime",
}


@dataclass(frozen=True)
class EpiTiming:
    """One trapezoidal lobe of the readout gradient, and its ADC window. A value is 0 where the header gives none."""

    ramp_up_us: float = 0
    flat_top_us: float = 0
    ramp_down_us: float = 0
    delay_us: float = 0  # from the start of the ramp to the start of the ADC window
    sample_count: float = 0
    dwell_us: float = 0

    @property
    def duration_us(self) -> float:
        """The duration of the lobe."""
        return self.ramp_up_us + self.flat_top_us + self.ramp_down_us


def format_epi_description(timing: EpiTiming, echo_count: int, navigator_count: int) -> str:
    """Return the `trajectoryDescription` element of trains with `timing`, `echo_count` and `navigator_count`."""
    values = {"etl": echo_count, "numberOfNavigators": navigator_count}
    values |= {name: round(getattr(timing, key)) for key, name in EPI_PARAMETER_NAMES.items() if key != "dwell_us"}
    integers = "".join(
        f"<userParameterLong><name>{name}</name><value>{value}</value></userParameterLong>"
        for name, value in values.items()
    )
    dwell = f"<userParameterDouble><name>dwellTime</name><value>{timing.dwell_us}</value></userParameterDouble>"
    return f"<trajectoryDescription><identifier>{EPI_IDENTIFIER}</identifier>{integers}{dwell}</trajectoryDescription>"
