"""The containers from k-space to image, and their validation."""
