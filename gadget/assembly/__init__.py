"""Assembly of readouts into k-space: `sorting` groups them into frames, and `assembler` places each on its `grid`."""
