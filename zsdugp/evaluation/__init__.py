"""Error metrics, and comparisons of methods on retrospectively undersampled data."""
