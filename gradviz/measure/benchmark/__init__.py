"""The runs of `benchmark`."""
