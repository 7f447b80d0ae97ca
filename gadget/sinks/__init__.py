"""Image outputs: series numbering and scaling, the format registry, and the writers."""
