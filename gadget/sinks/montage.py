"""Greyscale PNG montages."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import zsdugp

MAX_TILE_COUNT = 144
_MIN_TILE_SIZE, _MAX_TILE_SIZE = 256, 512  # pixels


def write_montage(
    path: Path, tiles: Sequence[tuple[np.ndarray, float]], is_smooth: bool = True, fingerprint: str = ""
) -> None:
    """Write a grid of tiles as PNG.

    Args:
        path: The output file.
        tiles: Pixels (y, x) from 0 to 1, each with its height-to-width ratio. Subsampled to `MAX_TILE_COUNT`.
        is_smooth: Bicubic resampling on black; otherwise nearest-neighbour on grey, for masks.
        fingerprint: Stored as the PNG comment.
    """
    from PIL import Image, PngImagePlugin

    tiles = tiles[:: math.ceil(len(tiles) / MAX_TILE_COUNT)]
    cell_size = int(np.clip(max(max(pixels.shape) for pixels, _ in tiles), _MIN_TILE_SIZE, _MAX_TILE_SIZE))
    column_count = math.ceil(math.sqrt(len(tiles)))
    row_count = math.ceil(len(tiles) / column_count)
    montage = Image.new("L", (column_count * cell_size, row_count * cell_size), 0 if is_smooth else 128)
    for index, (pixels, aspect) in enumerate(tiles):
        size = max(1, round(cell_size * min(1, 1 / aspect))), max(1, round(cell_size * min(1, aspect)))
        tile = Image.fromarray(np.rint(255 * np.clip(pixels, 0, 1)).astype(np.uint8))
        tile = tile.resize(size, Image.Resampling.BICUBIC if is_smooth else Image.Resampling.NEAREST)
        row, column = divmod(index, column_count)
        left, top = ((cell_size - length) // 2 for length in size)
        montage.paste(tile, (column * cell_size + left, row * cell_size + top))
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", f"zsdugp {zsdugp.__version__}")
    metadata.add_text("Comment", fingerprint)
    montage.save(path, "PNG", pnginfo=metadata)
