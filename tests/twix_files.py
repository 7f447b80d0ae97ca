"""Generated Siemens twix files. The byte layout is written here, independently of twixtools and of the reader."""

import struct
from dataclasses import dataclass, field

import numpy as np

# Bits of EvalInfoMask.
END, FEEDBACK, SYNC, CORRECTION, PHASE_CORRECTION, REFERENCE, REFLECT, NOISE, SINGLE_BAND = (
    1 << bit for bit in (0, 1, 5, 10, 21, 22, 24, 25, 38)
)
_COUNTERS = "line", "average", "slice", "partition", "echo", "phase", "repetition", "set", "segment", "ida"


@dataclass
class Block:
    samples: np.ndarray  # (coil, sample)
    flags: int = 0
    counters: dict = field(default_factory=dict)
    centre: tuple = (0, 0, 0)  # (column, line, partition)
    position: tuple = (0, 0, 0)
    quaternion: tuple = (0.5**0.5, 0, 0, 0.5**0.5)  # transverse, anterior to posterior
    cut_off: tuple = (0, 0)
    ice_parameters: tuple = ()
    coil_select: int = 0

    def encode(self, is_vb):
        coil_count, sample_count = self.samples.shape
        counters = [self.counters.get(name, 0) for name in _COUNTERS]
        start = struct.pack("<5I", 300, 1, 1, 4000, 0)  # the length is valid only for SYNC
        middle = struct.pack("<QHH10H8x2H", self.flags, sample_count, coil_count, *counters, *self.cut_off)
        middle += struct.pack("<HH8xHH", self.centre[0], self.coil_select, *self.centre[1:])
        geometry = struct.pack("<7f", *self.position, *self.quaternion)
        parameters = np.array(self.ice_parameters, "<u2").tobytes()
        channels = [row.astype("<c8").tobytes() for row in self.samples]
        if is_vb:
            mdh = start + middle + parameters.ljust(16, b"\0") + geometry + bytes(4)
            block = mdh + mdh.join(channels)
        else:
            block = start + bytes(20) + middle + geometry + parameters.ljust(64, b"\0")
            block += b"".join(bytes(32) + channel for channel in channels)
        return block.ljust(300, b"\xff") if self.flags & SYNC else block


def make_blocks(kspace, lines=None, flags=0, counters=None, **fields):
    """Return a block for each of the `lines` of `kspace` (coil, y, x), which is conjugated as Siemens stores it."""
    fields = {"centre": (kspace.shape[2] // 2, kspace.shape[1] // 2, 0), **fields}
    lines = range(kspace.shape[1]) if lines is None else lines
    return [Block(kspace[:, line].conj(), flags, {"line": line, **(counters or {})}, **fields) for line in lines]


def encode_measurement(blocks, size=16, coils=("A", "B"), factors=(), is_vb=False, ascconv=None, **parameters):
    """Return a measurement of a square matrix of `size`, with twofold readout oversampling and 4 mm pixels.

    Args:
        coils: the element names in channel order. The protocol lists them in reverse.
        factors: for raw data correction, by channel.
        ascconv: further values of `MeasYaps`, by path.
        parameters: further values of `Meas`, by name.
    """
    ascconv = {
        "tSequenceFileName": '"%SiemensSeq%\\gre"',
        "sKSpace.lBaseResolution": size,
        "sKSpace.ucTrajectory": "0x1",
        "sRXSPEC.alDwellTime[0]": 10000,
        "sSliceArray.asSlice[0].dReadoutFOV": 4.0 * size,
        "sSliceArray.asSlice[0].dPhaseFOV": 4.0 * size,
        "sSliceArray.asSlice[0].dThickness": 5.0,
        "alTR[0]": 20000,
        "alTE[0]": 5000,
        "alTE[1]": 15000,
        "alTI[0]": 300000,
        "sPrepPulses.ucInversion": "0x4",
        **(ascconv or {}),
    }
    for index, name in enumerate(reversed(coils)):
        prefix = f"{'asCoilSelectMeas' if is_vb else 'sCoilSelectMeas.aRxCoilSelectData'}[0].asList[{index}]"
        ascconv[f"{prefix}.l{'Rx' if is_vb else 'ADC'}ChannelConnected"] = len(coils) - index
        ascconv |= {f"{prefix}.sCoilElementID.tElement": f'"{name}"', f"{prefix}.lElementSelected": 1}
    sizes = dict.fromkeys(("NImageCols", "NImageLins", "iPEFTLength"), size)
    parameters = {"tProtocolName": "scan", "tPatientPosition": "FFS", **sizes, **parameters}
    meas = "".join(f'<ParamString."{name}"> {{ "{value}" }}\n' for name, value in parameters.items())
    elements = " ".join(f'{{ {{ "E" }} {{ 8.5 }} {{ {value.real} }} {{ {value.imag or ""} }} }}' for value in factors)
    meas += '<ParamArray."CoilSelects"> { <Default> <ParamMap.""> { <ParamDouble."dRawDataCorrectionFactorIm"> { } }\n'
    meas += f'{{ <MinSize> 1 {elements} }} }} <ParamLong."lNext"> {{ }}'
    yaps = "".join(f"{path} = {value}\n" for path, value in ascconv.items())
    buffers = {"Config": "", "Meas": meas, "MeasYaps": f"### ASCCONV BEGIN ###\n{yaps}\n### ASCCONV END ###"}
    encoded = {name.encode(): text.encode("latin1") for name, text in buffers.items()}
    protocol = b"".join(name + struct.pack("<xI", len(text)) + text for name, text in encoded.items())
    data = b"".join(block.encode(is_vb) for block in [*blocks, Block(np.zeros((1, 16)), END)])
    return struct.pack("<II", 8 + len(protocol), len(buffers)) + protocol + data


def encode_multi_raid(*measurements):
    """Return the file of VD and later that holds the encoded `measurements`."""
    table, body = struct.pack("<II", 0, len(measurements)), b""
    for measurement in measurements:
        table += struct.pack("<8xQQ128x", 10240 + len(body), len(measurement))
        body += measurement + bytes(-len(measurement) % 512)
    return table.ljust(10240, b"\0") + body
