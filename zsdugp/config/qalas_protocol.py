"""The timing of a QALAS sequence (Kvernby et al., J Cardiovasc Magn Reson 2014; 16:102)."""

from dataclasses import astuple, dataclass

from zsdugp.errors import SettingsError

TRAIN_COUNT = 5
# In the other two, long T1s are still inverted.
POSITIVE_TRAINS = (0, 3, 4)


@dataclass(frozen=True)
class QalasProtocol:
    """A cycle of five gradient-echo trains, with a T2 preparation before the first and an inversion before the second.

    Each field is also a setting, with `qalas_` before its name.
    """

    cycle_ms: float
    gap_ms: float  # from the start of one train to that of the next
    echoes: int  # in each train
    echo_spacing_ms: float
    flip_deg: float
    t2_prep_ms: float  # all of it: the decay, and then T1 recovery until the first train
    t2_decay_ms: float
    inversion_ms: float  # the pulse, during which nothing relaxes
    inversion_delay_ms: float  # from its end to the second train

    def __post_init__(self) -> None:
        checks = {
            "a value is not positive": not all(value > 0 for value in astuple(self)),
            f"qalas_flip_deg is {self.flip_deg:g}; give degrees, from 0.5 to 89": not 0.5 <= self.flip_deg < 90,
            f"qalas_t2_decay_ms is {self.t2_decay_ms:g}; give times in ms": self.t2_decay_ms < 1,
            f"qalas_echo_spacing_ms is {self.echo_spacing_ms:g}; give times in ms": self.echo_spacing_ms < 1,
            f"qalas_t2_decay_ms, {self.t2_decay_ms:g}, is longer than qalas_t2_prep_ms; give both": (
                self.t2_decay_ms > self.t2_prep_ms
            ),
            f"a train of {self.train_ms:g} ms (qalas_echoes times qalas_echo_spacing_ms), qalas_inversion_ms and "
            f"qalas_inversion_delay_ms do not fit between two starts, qalas_gap_ms {self.gap_ms:g} apart; "
            "give times in ms": self.wait_to_invert_ms < -1e-6,
            f"five trains qalas_gap_ms apart and qalas_t2_prep_ms do not fit in the cycle, qalas_cycle_ms "
            f"{self.cycle_ms:g}; give times in ms": self.wait_to_prepare_ms < -1e-6,
        }
        for reason, has_failed in checks.items():
            if has_failed:
                raise SettingsError(f"this QALAS timing cannot be right: {reason}")

    @property
    def train_ms(self) -> float:
        return self.echoes * self.echo_spacing_ms

    @property
    def wait_to_invert_ms(self) -> float:
        """After the first train."""
        return self.gap_ms - self.train_ms - self.inversion_ms - self.inversion_delay_ms

    @property
    def wait_to_prepare_ms(self) -> float:
        """After the last train."""
        return self.cycle_ms - (TRAIN_COUNT - 1) * self.gap_ms - self.train_ms - self.t2_prep_ms


PUBLISHED_PROTOCOL = QalasProtocol(
    cycle_ms=4500,
    gap_ms=900,
    echoes=128,
    echo_spacing_ms=5.8,
    flip_deg=4,
    t2_prep_ms=109.7,
    t2_decay_ms=100,
    inversion_ms=12.8,
    inversion_delay_ms=93.55,
)
