"""Settings, limits, presets and the method registry. Nothing here imports torch."""
