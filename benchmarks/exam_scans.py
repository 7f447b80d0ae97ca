"""The simulated scans of a routine exam, as MRD streams."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ismrmrd
import numpy as np
import torch

from gadget.mrd.builders import make_header, make_noise_readout, make_readout
from gadget.mrd.encoding import encode_stream
from zsdugp.operators.fourier import PLANE, to_kspace
from zsdugp.simulation.head import T1_WEIGHTED_MAGNITUDES, make_head_phantom
from zsdugp.simulation.patterns import Pattern
from zsdugp.simulation.scanner import simulate_coil_maps

SNR, NOISE_SAMPLE_COUNT = 30, 1024
RING_COIL_COUNT = 16  # a larger array has several rings along z
# The head's half length along z, over that of a volume's FOV and of a stack of slices.
VOLUME_HEAD_LENGTH, STACK_HEAD_LENGTH = 0.9, 1.15


@dataclass(frozen=True)
class ExamScan:
    grid: tuple[int, int, int]  # (z, y, x)
    coil_count: int
    pattern: Pattern
    counter: str = "slice"  # the ISMRMRD counter along z: slice, phase, repetition or kspace_encode_step_2
    partition_fraction: float = 1  # partial Fourier along z

    @property
    def is_volume(self) -> bool:
        return self.counter == "kspace_encode_step_2"

    def __str__(self) -> str:
        depth, rows, columns = self.grid
        size = f"{columns}x{rows}x{depth}" if self.is_volume else f"{depth} {self.counter}s of {columns}x{rows}"
        return f"{size}, {self.coil_count} coils, R = {self.pattern.acceleration}"

    def write_stream(self, path: Path) -> np.ndarray:
        """Write the scan to `path`, and return the k-space (coil, y, x) of its central slice or readout plane."""
        depth, rows, columns = self.grid
        lines, first_partition = np.flatnonzero(self.pattern.embedded_lines(rows)), 0
        kspace = torch.stack([plane[:, lines] for plane in self._simulate_planes()])  # z, coil, line, x
        if self.is_volume:
            first_partition = round(depth * (1 - self.partition_fraction))
            for coil in kspace.unbind(1):
                coil.copy_(to_kspace(coil, (0,)))
            kspace[:first_partition] = 0
        matrix = (depth if self.is_volume else 1, rows, columns)
        header = make_header(matrix, matrix, 123.2e6, (lines[0], lines[-1]), self.pattern.acceleration)
        with path.open("wb") as file:
            file.writelines(encode_stream(header, self._make_readouts(kspace.numpy(), lines, first_partition)))
        central = kspace.sum(-1).permute(1, 2, 0) if self.is_volume else kspace[depth // 2]
        sample = np.zeros((self.coil_count, rows, central.shape[-1]), np.complex64)
        sample[:, lines] = central
        return sample

    def _simulate_planes(self) -> Iterator[torch.Tensor]:
        """Yield the noisy k-space (coil, y, x) of each plane along z."""
        shape, rng, generator = self.grid[1:], np.random.default_rng(self.grid), torch.Generator().manual_seed(0)
        ring_count = -(-self.coil_count // RING_COIL_COUNT)
        maps = torch.from_numpy(simulate_coil_maps(shape, self.coil_count).astype(np.complex64))
        ring_positions = (2 * (torch.arange(self.coil_count) % ring_count) + 1) / ring_count - 1
        head_length = VOLUME_HEAD_LENGTH if self.is_volume else STACK_HEAD_LENGTH
        for position in np.linspace(-1, 1, self.grid[0]):
            if self.counter in ("phase", "repetition"):  # one slice that pulsates
                position, rng = 0.2 * abs(position), np.random.default_rng(self.grid)
            image = np.zeros(shape, np.complex64)
            if abs(position) < 0.99 * head_length:
                head = make_head_phantom(shape, rng, np.sqrt(1 - (position / head_length) ** 2))
                image += T1_WEIGHTED_MAGNITUDES[head.tissue] * head.texture * np.exp(1j * head.phase)
            gains = torch.exp(-((ring_positions - position) ** 2))[:, None, None]
            kspace = to_kspace(maps * (gains / gains.square().mean().sqrt()) * torch.from_numpy(image), PLANE)
            yield kspace + torch.randn(kspace.shape, dtype=kspace.dtype, generator=generator) / SNR

    def _make_readouts(self, kspace: np.ndarray, lines: np.ndarray, first: int) -> Iterator[ismrmrd.Acquisition]:
        noise = np.random.default_rng(0).normal(size=(self.coil_count, NOISE_SAMPLE_COUNT, 2)) @ [1, 1j]
        yield make_noise_readout(noise / (SNR * np.sqrt(2)))
        for index in range(first, len(kspace)):
            for line, samples in zip(lines, kspace[index].swapaxes(0, 1), strict=True):
                readout = make_readout(samples, position=(0, 0, 5 * index * (self.counter == "slice")))
                readout.idx.kspace_encode_step_1 = line
                setattr(readout.idx, self.counter, index)
                if line == lines[-1] and not self.is_volume:
                    readout.set_flag(ismrmrd.ACQ_LAST_IN_SLICE)
                yield readout


# 100 slices, 25 cine frames and two volumes of 256 planes along the readout.
EXAM = {
    "t2": ExamScan((30, 288, 384), 16, Pattern(2, 6 / 8)),
    "flair": ExamScan((30, 240, 320), 20, Pattern(2, 5 / 8, "late")),
    "t1": ExamScan((40, 208, 256), 12, Pattern(3, 6 / 8)),
    "cine": ExamScan((25, 156, 192), 16, Pattern(3, 6 / 8), "phase"),
    "mprage": ExamScan((176, 256, 256), 32, Pattern(2, 6 / 8), "kspace_encode_step_2"),
    "space": ExamScan((144, 216, 256), 16, Pattern(3, 1), "kspace_encode_step_2", partition_fraction=6 / 8),
}
